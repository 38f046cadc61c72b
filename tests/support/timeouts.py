"""Timeouts for tests that must pass on a machine of any speed."""

import pytest

from tests.support.processes import wait_until

TIMEOUT_SECONDS = (3, 15, 75)


def iterate_timeouts():
    """Yield growing timeouts, for a test in which a timeout must expire only after some state is reached.

    The test repeats its scenario, and leaves the loop once that state came first. It fails if that never happens.
    """
    yield from TIMEOUT_SECONDS
    pytest.fail(f"The expected state was not reached within a timeout of {TIMEOUT_SECONDS[-1]} s.")


async def wait_until_or_closed(workflow, condition):
    """Wait until `condition()` is true or `workflow`, a Temporal handle, has closed. Return `condition()`."""

    async def is_settled():
        return condition() or (await workflow.describe()).close_time

    await wait_until(is_settled)
    return condition()

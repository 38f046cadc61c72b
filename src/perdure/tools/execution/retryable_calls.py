"""Runs the calls that are safe to retry after any failure, and so need no claim.

A `read` changes nothing. The writes of a `transactional` call commit together with its ledger row, or not at all.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from perdure.app.file import File, replace_file_placeholders
from perdure.app.results import serialize_result
from perdure.core.errors import ToolError
from perdure.core.hooks.calling import HookError, run_user_code
from perdure.store.actions import CallAction
from perdure.store.business_keys import ClaimConflictError
from perdure.store.database import PoolTimeoutError
from perdure.store.files import FileMissingError, FileOwner
from perdure.store.tool_transactions import CallTransaction
from perdure.tools import files
from perdure.tools.invocation import Invocation, ToolRunner, create_error_output

# Runs and records one attempt, given the tool's runner and the attempt's number.
type _AttemptFunction = Callable[[ToolRunner, int], Awaitable[CallAction]]


class AttemptFailedError(Exception):
    """An attempt failed without changing anything, so it can be retried. The message gives the cause."""


async def run_read_call(call: Invocation) -> CallAction:
    """Run a `read` with retries, and record its result or its last error."""

    async def run_attempt(run_tool: ToolRunner, attempt_number: int) -> CallAction:
        async with _guard_tool_code(call):
            result = await run_tool()
        output = await files.store_result_files(call.runtime, call.action, result)
        return await call.record_outcome(output=output, attempts=attempt_number)

    return await _run_with_retries(call, run_attempt)


async def run_transactional_call(call: Invocation) -> CallAction:
    """Run a `transactional` call with retries. Each attempt runs in the transaction that records its result."""

    async def run_attempt(_: ToolRunner, attempt_number: int) -> CallAction:
        commit_task = asyncio.create_task(_commit_and_load_row(call, attempt_number))
        try:
            return await asyncio.shield(commit_task)
        finally:
            # Like any write, the commit is not interrupted by a cancellation.
            await asyncio.gather(commit_task, return_exceptions=True)

    return await _run_with_retries(call, run_attempt)


async def _run_with_retries(call: Invocation, run_attempt: _AttemptFunction) -> CallAction:
    """Repeat `run_attempt` while it raises `AttemptFailedError` and the tool has retries left."""
    attempt_number = 1
    while True:
        try:
            async with AsyncExitStack() as resources:
                run_tool = await call.acquire_resources(resources)
                return await run_attempt(run_tool, attempt_number)
        except ToolError as error:
            output = create_error_output("tool_error", str(error))
            return await call.record_outcome(status="failed", output=output, attempts=attempt_number)
        except AttemptFailedError as error:
            if attempt_number > call.tool.options.retries or call.fatal_error or call.is_out_of_time:
                output = create_error_output("failed", f"The call failed, and changed nothing: {error}")
                return await call.record_outcome(status="failed", output=output, attempts=attempt_number)

        await call.sleep_before_retry(attempt_number)
        attempt_number += 1


@asynccontextmanager
async def _guard_tool_code(
    call: Invocation, should_propagate: Callable[[BaseException], bool] = lambda error: False
) -> AsyncIterator[None]:
    """Apply the call's timeout to the block, and convert the block's errors to `AttemptFailedError`.

    A `ToolError`, a cancellation of the activity, and any error that `should_propagate` accepts are not converted.
    """
    try:
        async with asyncio.timeout(call.timeout):
            yield
    except BaseException as error:
        if _is_cancellation(error) or isinstance(error, ToolError | GeneratorExit) or should_propagate(error):
            raise
        raise AttemptFailedError(call.handle_error(error)) from None


def _is_cancellation(error: BaseException) -> bool:
    """Return whether the current task was cancelled. A tool can also raise `CancelledError` from a task of its own."""
    if not isinstance(error, asyncio.CancelledError):
        return False
    current_task = asyncio.current_task()
    return current_task is not None and current_task.cancelling() > 0


async def _commit_and_load_row(call: Invocation, attempt_number: int) -> CallAction:
    """Run the transaction, retrying during a database outage, and return the call's row."""
    runtime = call.runtime
    has_committed = await runtime.database.run_with_retry(lambda: _run_transaction(call, attempt_number))
    row = await runtime.ledger.require_action(call.action.key, CallAction)
    if not has_committed:
        return row

    if runtime.database.object_store:  # The transaction could store the result's files only in the database.
        for file in row.files:
            with suppress(FileMissingError):  # The tool can return a reference to a file that does not exist.
                await runtime.files.move_to_object_store(file.id, FileOwner(row.tenant, row.user))
    return await runtime.ledger.notify_if_finished(row)


async def _run_transaction(call: Invocation, attempt_number: int) -> bool:
    """Run the tool and commit its transaction. Return False if another attempt has already committed.

    An unexpected error becomes `AttemptFailedError`, unless it is an outage of Perdure's own database, which does not
    count against the tool's retries.
    """
    runtime = call.runtime
    task = await runtime.get_task(call.action.task)
    result_files: dict[str, File] = {}

    def store_files(connection: Any, output: Any) -> Any:
        references = files.store_files_in_transaction(connection, runtime, task, call.action, result_files)
        return replace_file_placeholders(output, references)

    transaction = CallTransaction(
        runtime.database, runtime.call_states, call.action, attempt_number, call.business_keys, store_files
    )
    try:
        if call.is_async:
            return await _run_async_tool(call, transaction, result_files)
        async with runtime.tool_threads.acquire_thread(call.tool.name, call.timeout) as run_in_thread:
            return bool(await run_in_thread(partial(_run_sync_tool, call, transaction, result_files)))
    except ToolError, ClaimConflictError, AttemptFailedError, HookError:
        raise
    except Exception as error:
        if runtime.database.is_outage(error) or isinstance(error, PoolTimeoutError):
            raise
        # For example, the tool violated a deferred constraint, which fails the commit.
        raise AttemptFailedError(call.handle_error(error)) from None


async def _run_async_tool(call: Invocation, transaction: CallTransaction, result_files: dict[str, File]) -> bool:
    """Run an async tool in `transaction`, and collect the files of its result in `result_files`."""

    async def run_in_session(session: Any) -> Any:
        async with _guard_tool_code(call, should_propagate=call.runtime.database.is_outage):
            result = await run_user_code(call.bind_function(replace(call.ctx, db=session)))
            await session.flush()
            output = serialize_result(result, result_files)
            await session.commit()
        return output

    return await transaction.run_async(run_in_session)


def _run_sync_tool(call: Invocation, transaction: CallTransaction, result_files: dict[str, File]) -> bool:
    """Run a sync tool in `transaction`, and collect the files of its result in `result_files`.

    A thread cannot be cancelled. So after the timeout, the tool's next statement fails, and its writes are rolled back.
    """
    timeout_at = math.inf

    def raise_if_timed_out() -> None:
        if time.monotonic() > timeout_at:
            raise TimeoutError

    def run_in_session(session: Any) -> Any:
        nonlocal timeout_at
        timeout_at = time.monotonic() + call.timeout
        try:
            result = call.bind_function(replace(call.ctx, db=session))()
        except PoolTimeoutError as error:  # This session has its connection, so the pool is that of another database.
            raise AttemptFailedError(call.handle_error(error)) from None
        raise_if_timed_out()
        session.flush()
        output = serialize_result(result, result_files)
        session.commit()
        return output

    return transaction.run_sync(run_in_session, before_statement=raise_if_timed_out)

"""The options of Perdure's own worker."""

import asyncio

from temporalio import activity

from perdure import Agent, tool
from perdure.activities.cancellation import describe_pending_activities
from perdure.testing import call


async def test_the_heartbeats_of_an_apps_activity_are_throttled_as_usual(start_harness):
    @activity.defn
    async def export_data() -> int:
        """Heartbeat for a few seconds, and return how many different heartbeats the server has seen."""
        received_details = set()
        for heartbeat_number in range(12):
            activity.heartbeat(heartbeat_number)
            await asyncio.sleep(0.3)
            _, [pending] = await describe_pending_activities(activity.client(), activity.info().workflow_id)
            received_details |= {payload.data for payload in pending.heartbeat_details.payloads}
        return len(received_details)

    harness = await start_harness(
        Agent("a", tools=[tool(export_data, effect="read")]), call("export_data"), lambda request: request.last
    )
    assert (await harness.run("Export.")).answer == "1"

"""Stored histories must replay, or a deployment would break tasks in flight. record.py records them."""

import gzip
import json

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Interceptor, Replayer, WorkflowInboundInterceptor, WorkflowOutboundInterceptor
from temporalio.workflow import NondeterminismError

from perdure import Agent, PerdurePlugin
from perdure.core.payloads.base import StructuredOutput
from perdure.core.payloads.structured_outputs import SupervisorDecision
from perdure.worker.plugin import WORKFLOWS
from perdure.workflows.strategies import react
from perdure.workflows.strategies.registry import STRATEGIES
from tests.replay.record import HISTORY_DIRECTORY

RECORDING_PATHS = sorted(HISTORY_DIRECTORY.glob("*.json.gz"))


def load_recording(path):
    return json.loads(gzip.decompress(path.read_bytes()))


async def replay_recording(path):
    """Replay the histories at `path`. Return the ledger keys in them that the current code did not request."""
    workflow_histories = [WorkflowHistory.from_json(run["id"], run["history"]) for run in load_recording(path)["runs"]]
    requested_keys = set()

    class KeyRecordingOutboundInterceptor(WorkflowOutboundInterceptor):
        def start_activity(self, input):
            requested_keys.add(input.args[0].get("key"))
            return super().start_activity(input)

    class KeyRecordingInboundInterceptor(WorkflowInboundInterceptor):
        def init(self, outbound):
            super().init(KeyRecordingOutboundInterceptor(outbound))

    class KeyRecordingInterceptor(Interceptor):
        def workflow_interceptor_class(self, input):
            return KeyRecordingInboundInterceptor

    async def iterate_histories():
        for history in workflow_histories:
            yield history

    # The app differs from the recorded one, because workflow code must never read the live agent registry.
    replayer = Replayer(workflows=[], plugins=[PerdurePlugin(Agent("other"))], interceptors=[KeyRecordingInterceptor()])
    await replayer.replay_workflows(iterate_histories())
    activities = [
        event.activity_task_scheduled_event_attributes for history in workflow_histories for event in history.events
    ]
    payloads = [
        activity.input.payloads[0] for activity in activities if activity.activity_type.name.startswith("perdure.")
    ]
    return {json.loads(payload.data).get("key") for payload in payloads} - requested_keys


@pytest.mark.parametrize("path", RECORDING_PATHS, ids=lambda path: path.name)
async def test_a_stored_history_replays_with_the_same_ledger_keys(path):
    assert await replay_recording(path) == set()


async def test_replay_detects_a_changed_ledger_key(monkeypatch):
    monkeypatch.setattr(SupervisorDecision, "permanent_name", "moved:Directions")
    assert await replay_recording(next(path for path in RECORDING_PATHS if "supervisor_assigns" in path.name))


def test_structured_outputs_keep_their_released_names():
    class_names_by_module = {
        "auto": ["Choice"],
        "checks": ["Judgement"],
        "delegation": ["Reply"],
        "evals": ["Verdict"],
        "experience": ["Review", "Way"],
        "planning": ["Complexity", "Simple", "Moderate", "Complex", "Rest", "Graph"],
        "reflection": ["Insight"],
        "remembering": ["Facts", "Comparison"],
        "stepping": ["Met"],
        "teams.parallel": ["Conflicts"],
        "teams.router": ["Choice"],
        "teams.supervisor": ["Directions"],
        "tree": ["Rating"],
    }
    released_names = {
        f"perdure.workflows.{module}:{name}" for module, names in class_names_by_module.items() for name in names
    }
    assert released_names <= {output_class.permanent_name for output_class in StructuredOutput.classes_by_name.values()}


def test_every_workflow_and_strategy_has_a_stored_history():
    recordings = [load_recording(path) for path in RECORDING_PATHS]
    recorded_types = {run["type"] for recording in recordings for run in recording["runs"]}
    assert recorded_types == {workflow_class.__name__ for workflow_class in WORKFLOWS}
    assert {name for recording in recordings for name in recording["strategies"]} == set(STRATEGIES)


async def test_replay_detects_a_changed_workflow(monkeypatch):
    run_react = react.run

    async def run_with_extra_activity(ctx, state):
        await ctx.record_note(state.transcript, "surprise")
        return await run_react(ctx, state)

    monkeypatch.setitem(STRATEGIES, "react", (react.ReactState, run_with_extra_activity))
    with pytest.raises(NondeterminismError):
        await replay_recording(
            next(path for path in RECORDING_PATHS if load_recording(path)["strategies"] == ["react"])
        )

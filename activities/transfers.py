"""The worker's side of transfers: which agents have held a request, and which one takes a conversation's next turn."""

from itertools import pairwise

from perdure.core.payloads.names import make_transfer_tool_name
from perdure.core.payloads.task import AnswerRules, TransferHistory
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.tasks import TaskRecord


async def apply_transfer(runtime: Runtime, record: TaskRecord, sender: RunningTask, transfers: TransferHistory) -> None:
    """Make the new task `record` the holder of `sender`'s request. Its initial `goal` summarizes the work so far."""
    previous_summary = sender.record.background.get("transfer", "")
    if transfers.count:
        record.background["transfer"] = f"{previous_summary}\n\n{record.goal}".strip()
    record.goal = sender.record.goal
    record.attached = sender.record.attached
    record.transfers = transfers.to_payload()
    # A later turn comes straight to its holder, and must get no permission that it would have lost on the way.
    for allowed in (sender.definition.agents[name].permissions for name in transfers.path):
        record.permissions = [
            permission for permission in record.permissions if allowed is None or permission in allowed
        ]
    if transfers.origin == record.root:
        await runtime.tasks.update_task(record.root, transfers=record.transfers)


async def list_inherited_rules(runtime: Runtime, task: RunningTask) -> list[AnswerRules]:
    """Return the checks and output types of the other agents that have held `task`'s request."""
    if task.transfers is None:
        return []
    origin = await runtime.get_task(task.transfers.origin)
    inherited_rules = []
    for name in task.holder_names:
        spec = task.definition.agents[name]
        rules = AnswerRules(
            agent=name,
            task_queue=spec.task_settings.task_queue or origin.record.task_queue,
            has_functions=spec.task_settings.has_check_functions,
            has_output_type=spec.output is not None,
            judges=spec.task_settings.judges,
        )
        if name != task.record.agent and not rules.is_empty:
            inherited_rules.append(rules)
    return inherited_rules


async def resolve_turn_holder(runtime: Runtime, task: RunningTask) -> None:
    """Route a turn to the agent that held the latest earlier turn sent to the same agent.

    The path is truncated at the first transfer that the app no longer allows.
    """
    record = task.record
    agents = task.definition.agents
    if record.parent or not record.history or not task.spec.task_settings.callees:
        return
    turn_keys = record.history.get("turns", [])
    turns_by_key = await runtime.tasks.get_tasks(turn_keys)
    earlier_turns = [turns_by_key[key] for key in reversed(turn_keys) if key in turns_by_key]
    # A turn without a history was cancelled in the queue.
    last_turn = next((turn for turn in earlier_turns if turn.history and turn.agent == record.agent), None)
    last_path = TransferHistory.model_validate(last_turn.transfers).path if last_turn and last_turn.transfers else []
    path = [record.agent]
    for sender, target in pairwise(last_path):
        tool = agents[sender].tools.get(make_transfer_tool_name(target))
        if not (tool and tool.transfer):
            break
        path.append(target)
    if path[1:]:
        record.transfers = TransferHistory(path=path, origin=record.key).to_payload()
        record.history = record.history | {"transferred": path}


def get_turn_transfer_path(record: TaskRecord) -> list[str]:
    """Return the path that `resolve_turn_holder` stored. Unlike `record.transfers`, it is constant during the turn."""
    return [] if record.parent else list((record.history or {}).get("transferred", ()))

"""Messages between agents. Each is an action whose status is unread, then read, then processed once its reader ends."""

from perdure.core.payloads.steps import PromptMessage
from perdure.core.utils.text import compute_digest
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask

_SENDING_TOOLS = {"send_message", "publish"}
_AT_ONCE = 20


def get_inbox_key(task: RunningTask, member: str) -> str:
    """The inbox for what colleagues send to `member`, who is in the same team as this task.

    Assignments and results go to another inbox, which is the receiving task's own key.
    """
    return compute_digest(task.record.parent, member)


async def list_unread_messages(runtime: Runtime, task: RunningTask) -> list[PromptMessage]:
    """What a member's next model call is told of its colleagues' messages."""
    can_send = any(_SENDING_TOOLS & spec.tools.keys() for spec in task.definition.agents.values())
    if not (task.record.parent and can_send):  # then no message can exist, so skip the query
        return []
    found = await runtime.ledger.list_unread_messages(get_inbox_key(task, task.record.agent))
    return [
        PromptMessage(
            prompt="message",
            values={"sender": each.sender, "topic": each.topic},
            outputs={"text": each.key},
            is_pinned=True,
        )
        for each in found[:_AT_ONCE]
    ]


async def mark_messages_processed(runtime: Runtime, task: RunningTask) -> None:
    """Mark the messages that `task` has read as processed, once it has ended."""
    if task.record.parent or task.member_descriptions or task.spec.task_settings.callees:
        await runtime.ledger.mark_processed(task.record.key, get_inbox_key(task, task.record.agent))

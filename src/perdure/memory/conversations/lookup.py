"""Resolves an id from the command line to a conversation."""

from perdure.core.errors import PerdureError
from perdure.core.payloads.contract import check_name
from perdure.store.conversations import Conversation
from perdure.store.database import Database
from perdure.store.tasks import TaskStore


async def resolve_conversation(database: Database, name: str, *, follow_task: bool) -> Conversation | None:
    """Return the conversation that `name` identifies, or None. It is tried as a task id, then as a conversation id.

    A task id resolves to that task's conversation if `follow_task` is set, and to None otherwise.

    Raises:
        PerdureError: The task has no conversation, or several conversations have this id.
    """
    check_name("An id", name)
    task_store = TaskStore(database)
    if task := await task_store.get_latest_by_id(name):
        if not follow_task:
            return None
        root_task = await task_store.get_task(task.root) or task
        if not root_task.conversation or root_task.trial:
            raise PerdureError(f"Task {name!r} is not a turn of a conversation. Leave --conversation out.")
        return await Conversation.load_for_task(database, root_task)

    conversations = await Conversation.list_by_name(database, name)
    owners = {(conversation.id.tenant, conversation.id.user, conversation.id.agent) for conversation in conversations}
    if len(owners) > 1:
        raise PerdureError(
            f"Several users or agents have a conversation {name!r}. Give the id of one of its tasks, with "
            "--conversation. `perdure runs --user NAME` lists them."
        )
    return conversations[0] if conversations else None

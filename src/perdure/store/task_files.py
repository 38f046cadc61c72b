"""The files that a task can use, each under a unique name.

These are the files of its whole tree and, in a conversation, of the earlier turns. A name is never reassigned: a second
"chart.png" becomes "chart-2.png". So a call that a person approves by file name runs with that same file.
"""

from dataclasses import replace
from datetime import datetime
from itertools import count
from posixpath import splitext

import sqlalchemy as sa

from perdure.core.payloads.files import FileInfo, normalize_name
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest
from perdure.store.actions import Action, ToolAction
from perdure.store.conversations import Conversation, ConversationId
from perdure.store.database import Database
from perdure.store.files import FileOwner
from perdure.store.ledger import Ledger
from perdure.store.schema import actions, files, task_files
from perdure.store.states import MiddlewareState
from perdure.store.tasks import TaskRecord, TaskStore

_SELECT_SOURCE_CALLS = sa.select(task_files.c.action).where(task_files.c.root == sa.bindparam("root_key"))


class TaskFileStore:
    """The names under which a task's tree refers to files."""

    def __init__(self, database: Database, task: TaskRecord) -> None:
        self._database = database
        self._task = task
        self.owner = FileOwner(task.tenant, task.user)

    async def list_files(self, *, include_withheld: bool = False, until: datetime | None = None) -> list[FileInfo]:
        """Return the files, oldest first. `include_withheld` adds those that middleware has not released."""
        query = self._select_visible_files().where(sa.true() if include_withheld else ~task_files.c.withheld)
        query = query.where(task_files.c.added_at <= until) if until else query
        return list(dict.fromkeys(FileInfo(*row) for row in await self._database.execute(query)))

    async def release_files(self, ids: list[str]) -> None:
        """Mark the files with `ids` as no longer withheld."""
        conditions = task_files.c.root == self._task.root, task_files.c.file.in_(ids)
        await self._database.execute(task_files.update().where(*conditions).values(withheld=False))

    async def list_output_files(self) -> list[FileInfo]:
        """Return the files in the recorded results of the task and its members."""
        if not (
            keys := {
                key
                for (key,) in await self._database.execute(_SELECT_SOURCE_CALLS, {"root_key": self._task.root})
                if key
            }
        ):
            return []
        call_conditions = (
            actions.c.key.in_(keys),
            actions.c.status == "succeeded",
            TaskStore.match_subtree_actions(self._task),
        )
        calls: list[ToolAction] = await Ledger(self._database).find_actions(*call_conditions)
        visible_files = set(await self.list_files())
        return list(dict.fromkeys(file for call in calls for file in call.files if file in visible_files))

    async def register_file(self, file: FileInfo, call: Action | None = None) -> FileInfo:
        """Register a stored `file`, and return it with its unique name. `call` is the tool call that returned it."""
        return await self._database.run_in_transaction(
            lambda connection: connection.run_sync(self.register_file_in_transaction, file, call)
        )

    def register_file_in_transaction(self, connection: sa.Connection, file: FileInfo, call: Action | None) -> FileInfo:
        """Register `file` under a unique name, in the caller's transaction."""
        call_key = call and call.key
        is_withheld = call is not None and call.middleware_state is MiddlewareState.PENDING
        stem, suffix = splitext(file.name)
        while True:  # retry if a concurrent call takes the same name
            rows = connection.execute(self._select_visible_files(include_later_turns=not self._task.trial)).all()
            ids_by_name = {normalize_name(name): id for id, name, *_ in rows}
            names = (f"{stem}-{number}{suffix}" if number > 1 else file.name for number in count(1))
            name = next(
                candidate for candidate in names if ids_by_name.get(normalize_name(candidate), file.id) == file.id
            )
            row = {
                "root": self._task.root,
                "file": file.id,
                "name": name,
                "action": call_key,
                "added_at": get_utc_now(),
            }
            insert = self._database.build_insert(task_files).values(
                key=compute_digest(self._task.root, name), withheld=is_withheld, **row
            )
            upsert = insert.on_conflict_do_update(
                index_elements=["key"],
                set_={"action": sa.func.coalesce(task_files.c.action, call_key)}
                | ({} if is_withheld else {"withheld": False}),
                where=task_files.c.file == file.id,
            )
            if connection.execute(upsert.returning(task_files.c.key)).all():
                return replace(file, name=name)

    def _select_visible_files(self, *, include_later_turns: bool = False) -> sa.Select[str, str, str, int]:
        """Return a query for the files. `include_later_turns` adds those of turns sent after this task started."""
        history = self._task.history or {}
        is_visible: sa.ColumnElement[bool] = task_files.c.root.in_([self._task.root, *history.get("turns", ())])
        if conversation_fields := history.get("conversation"):
            conversation = Conversation(self._database, ConversationId(**conversation_fields))
            turn_key_query = conversation.select_turn_keys(
                until=get_utc_now() if include_later_turns else datetime.fromisoformat(history["as_of"])
            )
            # A fork sees the same turns as its original, but not the files that the original created.
            is_visible |= task_files.c.root.in_(turn_key_query) & (task_files.c.root != history.get("turn"))
        query = sa.select(files.c.key, task_files.c.name, files.c.media_type, files.c.size)
        return query.where(is_visible, files.c.key == task_files.c.file, self.owner.condition).order_by(
            task_files.c.added_at
        )

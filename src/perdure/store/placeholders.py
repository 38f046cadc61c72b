"""Stores the secret behind each placeholder that was shown to a model."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import batched
from typing import Any, cast

import sqlalchemy as sa

from perdure.core.masking.placeholders import (
    PlaceholderMasker,
    Secret,
    find_tags,
    restore_placeholders,
    reveal_placeholders,
)
from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import compute_digest
from perdure.store.database import Database
from perdure.store.schema import placeholders
from perdure.store.tasks import TaskRecord

_MAX_RESTORED = 200  # this many recently restored secrets are masked wherever they appear
_TAGS_PER_QUERY = 1000


class PlaceholderStore:
    """Stores the secrets that placeholders replace, and restores them."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def save_placeholders(self, masker: PlaceholderMasker, task: TaskRecord) -> None:
        """Store the new placeholders of `masker`. Call this before recording a text that it has masked.

        Once a secret is stored with `is_certain`, that flag is never cleared.
        """
        if not (unsaved_secrets := dict(masker.unsaved_secrets)):
            return
        insert = self._database.build_insert(placeholders)
        # The value now belongs to this task, so retention keeps it for as long as the newest task that showed it.
        update_values = {
            "root": insert.excluded.root,
            "is_certain": placeholders.c.is_certain | insert.excluded.is_certain,
        }
        owner_values = {"salt": masker.salt, "root": task.root}
        rows = [
            {
                **owner_values,
                "key": compute_digest(masker.salt, tag),
                "tag": tag,
                "value": unsaved_secrets[tag].value,
                "kind": unsaved_secrets[tag].kind,
                "is_certain": unsaved_secrets[tag].is_certain,
            }
            for tag in sorted(unsaved_secrets)
        ]
        await self._database.execute(insert.on_conflict_do_update(index_elements=["key"], set_=update_values), rows)
        for tag, secret in unsaved_secrets.items():
            if masker.unsaved_secrets.get(tag) is secret:
                del masker.unsaved_secrets[tag]

    async def restore_secrets(
        self, masker: PlaceholderMasker, value: Any, *, allow_certain: bool, allow_untagged: bool = False
    ) -> Any:
        """Replace the placeholders in the JSON `value` with their secrets. Raises like `restore_placeholders`."""
        secrets = await self.find_secrets(masker.salt, value)
        restored_value = restore_placeholders(
            value, secrets, allow_certain=allow_certain, allow_untagged=allow_untagged
        )
        for is_in_batch in _match_in_batches(secrets):
            await self._database.execute(
                placeholders.update()
                .where(placeholders.c.salt == masker.salt, is_in_batch)
                .values(restored_at=get_utc_now())
            )
        masker.restored_secrets |= secrets
        return restored_value

    async def reveal_secrets[T](self, task: TaskRecord, answer: T) -> T:
        """Restore the placeholders in an answer of `task`, for its user. Stored answers keep theirs."""
        secrets = await self.find_secrets(task.salt or task.root, answer)
        return cast(T, reveal_placeholders(answer, secrets)) if secrets else answer

    async def reveal_answer(self, task: TaskRecord) -> TaskRecord:
        """Return a copy of `task` with the placeholders in its answer and output restored."""
        answer, output = await self.reveal_secrets(task, [task.answer, task.output])
        return replace(task, answer=answer, output=output)

    async def find_secrets(self, salt: str, value: Any) -> dict[str, Secret]:
        """Return the secrets of the placeholders in the JSON `value`, by tag."""
        secrets: dict[str, Secret] = {}
        for is_in_batch in _match_in_batches(find_tags(value)):
            secrets |= await self._load_secrets(salt, is_in_batch)
        return secrets

    async def load_restored(self, masker: PlaceholderMasker) -> None:
        """Load the secrets that any worker has restored in this conversation into `masker`."""
        masker.restored_secrets = await self._load_secrets(
            masker.salt, placeholders.c.restored_at.is_not(None), _MAX_RESTORED
        )

    async def _load_secrets(
        self, salt: str, condition: sa.ColumnElement[bool], limit: int | None = None
    ) -> dict[str, Secret]:
        columns = placeholders.c.tag, placeholders.c.value, placeholders.c.kind, placeholders.c.is_certain
        query = sa.select(*columns).where(placeholders.c.salt == salt, condition)
        rows = await self._database.execute(query.order_by(placeholders.c.restored_at.desc()).limit(limit))
        return {tag: Secret(*secret) for tag, *secret in rows}


def _match_in_batches(tags: Iterable[str]) -> list[sa.ColumnElement[bool]]:
    return [placeholders.c.tag.in_(batch) for batch in batched(sorted(tags), _TAGS_PER_QUERY, strict=False)]

"""Applies agents' custom masking patterns to stored data before it is displayed."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Self

from perdure.core.masking.placeholders import map_strings
from perdure.store.actions import Action
from perdure.store.tasks import TaskRecord, TaskStore

_TASK_TEXT_FIELDS = ("goal", "instructions", "background", "reason", "answer", "output", "handoff", "undo", "attached")


class PatternMasker:
    """Replaces each match of a custom pattern with `[kind]`. Callers apply the built-in patterns separately."""

    def __init__(self, patterns: Iterable[tuple[str, str]] = ()) -> None:
        self._patterns = [(f"[{kind}]", re.compile(pattern)) for kind, pattern in patterns]

    @classmethod
    async def load(cls, task_store: TaskStore, tasks: Iterable[TaskRecord]) -> Self:
        """Load the patterns of every agent in the pinned definitions of `tasks`."""
        return cls(await task_store.load_masking_patterns({task.definition for task in tasks}))

    def mask_text(self, text: str) -> str:
        """Apply each pattern to `text`, in order."""
        for placeholder, pattern in self._patterns:
            text = pattern.sub(partial(_replace_nonempty_match, placeholder), text)
        return text

    def mask_value(self, value: Any) -> Any:
        """Mask every string in the JSON value `value`."""
        return map_strings(value, self.mask_text) if self._patterns else value

    def mask_task(self, task: TaskRecord) -> TaskRecord:
        """Return a copy of `task` with the fields that users and models wrote masked."""
        return replace(task, **{name: self.mask_value(getattr(task, name)) for name in _TASK_TEXT_FIELDS})

    def mask_action[A: Action](self, action: A) -> A:
        """Return `action` with its content masked. The argument is not modified."""
        return action.map_content(self.mask_value) if self._patterns else action


def _replace_nonempty_match(placeholder: str, match: re.Match[str]) -> str:
    return placeholder if match[0] else ""

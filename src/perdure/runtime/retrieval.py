"""The query with which a task searches memory, knowledge and lessons, and the record of the results it was shown."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass

from perdure.core import upcasting
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.action_metadata import CallMetadata
from perdure.store.actions import Action

_MAX_QUERY_CHARS = 2000


@dataclass(frozen=True)
class Quote:
    """A passage or a memory that a model was shown. `source` is the passage's citation, or the memory's id."""

    source: str
    text: str


async def build_search_query(runtime: Runtime, task: RunningTask) -> str:
    """Return the task's masked goal as a search query.

    If a member receives its team's goal, the conversation and memories are prepended to it. That prefix is removed.
    """
    query = task.masking.mask_text(task.record.goal)
    ancestor = task
    while ancestor.record.parent:
        ancestor = await runtime.get_task(ancestor.record.parent)
        ancestor_goal = task.masking.mask_text(ancestor.record.goal).strip()
        if query.endswith(ancestor_goal):
            query = ancestor_goal
    return query[-_MAX_QUERY_CHARS:]


def record_background_quotes(task: RunningTask, source: str, quotes: Iterable[Quote]) -> None:
    """Add the quotes that precede a task's goal to its record, before the record is stored."""
    task.record.retrieved = (task.record.retrieved or {}) | {source: [asdict(quote) for quote in quotes]}


def record_result_quotes(call: Action, quotes: Iterable[Quote]) -> None:
    """Add the quotes in a tool call's result to its metadata, before the call is recorded."""
    call.add_metadata(CallMetadata(retrieved_quotes=[asdict(quote) for quote in quotes]))


async def list_shown_quotes(runtime: Runtime, task: RunningTask, source: str, tool: str) -> list[Quote]:
    """Return the quotes from `source` that a task and its members saw, in their background or through `tool`."""
    quotes: list[Quote] = []
    for record in await runtime.tasks.list_subtree_tasks(task.record.key):
        quotes += _parse_quotes((record.retrieved or {}).get(source), record.background.get(source, ""))
    for call in await runtime.ledger.list_tool_calls(task.record, tool, limit=50):
        quotes += _parse_quotes(call.retrieved_quotes, call.text)
    return quotes


def _parse_quotes(recorded_quotes: list[dict[str, str]] | None, shown_text: str) -> list[Quote]:
    """Return the recorded quotes. Older formats did not record them, so they are then parsed from the text."""
    if recorded_quotes is None:
        recorded_quotes = upcasting.parse_retrieved_quotes(shown_text)
    return [Quote(**fields) for fields in recorded_quotes]

"""Builds list filters from user input, and reads the lists and totals that the client, CLI and server return."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import asdict, replace
from datetime import datetime, timedelta
from typing import Any, Literal, TypedDict, Unpack, get_args

from perdure.client.pagination import (
    MAX_PAGE_SIZE,
    PAGE_SIZE,
    ConversationSummary,
    Page,
    PendingItem,
    TaskSummary,
    check_limit,
    decode_cursor,
    encode_cursor,
)
from perdure.client.pattern_masker import PatternMasker
from perdure.core.errors import InvalidValueError, PerdureError
from perdure.core.masking.previews import redact_secrets
from perdure.core.payloads.contract import DECISIONS, DEFAULT_PRIORITY, check_labels, check_name
from perdure.core.payloads.names import EVALUATION_PREFIX, PART_HIDDEN_NOTICE
from perdure.core.utils.clock import get_utc_now, parse_time, to_utc
from perdure.store.actions import Vote, WaitAction
from perdure.store.database import Database
from perdure.store.feedback import load_feedback
from perdure.store.ledger import Ledger
from perdure.store.listings import CallFilter, ConversationFilter, ListingStore, PageCursor, TaskFilter, WaitFilter
from perdure.store.spending import Spending, SpendingFilter, get_spending
from perdure.store.tasks import TaskRecord, TaskStore

TaskState = Literal["running", "queued", "waiting", "completed", "exhausted", "escalated", "failed", "cancelled"]
TimeFilter = datetime | timedelta | str
_Redactor = Callable[[Any], Any]
_PRIORITIES = range(1, 6)


class ListFilters(TypedDict, total=False):
    """The filters that every list accepts.

    An omitted filter matches everything. `tenant=None` matches only items with no tenant, and `user=None` only items
    with no user. `since` and `until` take a datetime, an age as a timedelta, or a string such as "2026-05-01" or "7d".
    """

    tenant: str | None
    user: str | None
    agent: str | None
    labels: dict[str, str] | None
    since: TimeFilter | None
    until: TimeFilter | None


class ListReader:
    """Reads paginated lists and usage totals from the database.

    Goals are always masked. With `masked`, all other text from users and models is masked too.
    """

    def __init__(self, database: Database, *, masked: bool = False) -> None:
        self._database = database
        self._masks_all_text = masked
        self._listing_store = ListingStore(database)
        self._task_store = TaskStore(database)

    async def list_tasks(
        self, task_filter: TaskFilter, limit: int = PAGE_SIZE, after: str | None = None
    ) -> Page[TaskSummary]:
        """Return one page of tasks, newest first."""
        check_limit(limit)
        tasks = await self._listing_store.list_tasks(task_filter, limit + 1, decode_cursor(after))
        page = _cut_page(tasks, limit, lambda task: PageCursor(task.started_at, task.key))
        summaries = await self.summarize_tasks(page.items, with_cases=not task_filter.include_cases)
        return Page(summaries, page.next)

    async def summarize_tasks(self, tasks: list[TaskRecord], *, with_cases: bool = True) -> list[TaskSummary]:
        """Load the status, usage and feedback of `tasks`. `with_cases` adds the usage of an evaluation's cases."""
        task_keys = [task.key for task in tasks]
        redact = await self._load_redactor(tasks)
        masker = await PatternMasker.load(self._task_store, tasks)
        state_by_key = await self._listing_store.get_task_states(tasks)
        usage_by_key = await self._task_store.get_tree_usage(task_keys)
        feedback_by_key = await load_feedback(self._database, task_keys)
        for task in tasks:
            if with_cases and task.id.startswith(EVALUATION_PREFIX):
                usage_by_key[task.key] += await self._listing_store.get_case_usage(task.id)

        return [
            TaskSummary(
                task_id=task.id,
                status=state_by_key[task.key],
                agent=task.agent,
                user=task.user,
                tenant=task.tenant,
                conversation=task.conversation,
                labels=task.labels or {},
                priority=task.priority or DEFAULT_PRIORITY,
                goal=redact_secrets(masker.mask_text(task.goal)),
                reason=redact(task.reason),
                started_at=task.started_at,
                ended_at=task.ended_at,
                usage=usage_by_key[task.key],
                feedback=[redact(asdict(feedback)) for feedback in feedback_by_key[task.key]],
            )
            for task in tasks
        ]

    async def list_pending(
        self, wait_filter: WaitFilter, limit: int = PAGE_SIZE, after: str | None = None
    ) -> Page[PendingItem]:
        """Return one page of pending requests, oldest first."""
        check_limit(limit)
        waits = await self._listing_store.list_waits(wait_filter, limit + 1, decode_cursor(after))
        page = _cut_page(waits, limit, lambda wait: PageCursor(wait.started_at, wait.key))
        return Page(await self.create_pending_items(page.items), page.next)

    async def create_pending_items(self, waits: list[WaitAction]) -> list[PendingItem]:
        """Join each wait with its root task and its votes. A wait whose task has been deleted is omitted."""
        root_tasks = await self._task_store.get_tasks({wait.root for wait in waits})
        redact = await self._load_redactor(root_tasks.values())
        edited_root_keys = {wait.root for wait in waits if wait.input.get("approved_by")}
        earlier_waits = await Ledger(self._database).list_waits(edited_root_keys, include_decided=True)
        return [
            _create_pending_item(wait, root_tasks[wait.root], _collect_votes(wait, earlier_waits), redact)
            for wait in waits
            if wait.root in root_tasks
        ]

    async def list_conversations(
        self, conversation_filter: ConversationFilter, limit: int = PAGE_SIZE, after: str | None = None
    ) -> Page[ConversationSummary]:
        """Return one page of conversations, most recently active first."""
        check_limit(limit)
        last_turns = await self._listing_store.list_conversations(conversation_filter, limit + 1, decode_cursor(after))
        page = _cut_page(last_turns, limit, lambda turn: PageCursor(turn.ended_at, turn.key))
        tasks_by_key = await self._task_store.get_tasks([turn.key for turn in page.items])
        state_by_key = await self._listing_store.get_task_states(list(tasks_by_key.values()))
        masker = await PatternMasker.load(self._task_store, tasks_by_key.values())

        summaries = []
        for turn in page.items:
            if task := tasks_by_key.get(turn.key):
                summary = ConversationSummary(
                    conversation=turn.conversation,
                    user=task.user,
                    tenant=task.tenant,
                    agent=task.agent,
                    turns=turn.turn_count,
                    task_id=task.id,
                    status=state_by_key[task.key],
                    text=redact_secrets(masker.mask_text(task.goal)),
                    at=turn.ended_at,
                )
                summaries.append(summary)
        return Page(summaries, page.next)

    async def get_usage(self, spending_filter: SpendingFilter, group_by: str | None = None) -> Spending:
        """Sum the tokens and cost of the matching calls."""
        return await get_spending(self._database, spending_filter, group_by)

    async def _load_redactor(self, tasks: Iterable[TaskRecord]) -> _Redactor:
        if not self._masks_all_text:
            return lambda value: value
        masker = await PatternMasker.load(self._task_store, tasks)
        return lambda value: redact_secrets(masker.mask_value(value))


async def collect_pages[T](max_items: int, read_page: Callable[[int, str | None], Awaitable[Page[T]]]) -> Page[T]:
    """Call `read_page(limit, after)` until `max_items` items have been read or the list ends."""
    page = await read_page(min(max_items, MAX_PAGE_SIZE), None)
    while page.next and len(page.items) < max_items:
        next_page = await read_page(min(max_items - len(page.items), MAX_PAGE_SIZE), page.next)
        page = Page([*page.items, *next_page.items], next_page.next)
    return page


def parse_owner_options(tenant: str | None, user: str | None) -> ListFilters:
    """Convert command-line options or query parameters, in which None means "omitted", to filters."""
    filters: ListFilters = {}
    if tenant is not None:
        filters["tenant"] = tenant
    if user is not None:
        filters["user"] = user
    return filters


def build_task_filter(
    status: str | None = None, priority: int | None = None, cases: bool = False, **filters: Unpack[ListFilters]
) -> TaskFilter:
    """Validate the filters of a task list. With `cases`, the list includes each run of an evaluation's cases."""
    _check_choice("status", status, get_args(TaskState))
    _check_choice("priority", priority, _PRIORITIES)
    # A person responds to the run of a case, not to its evaluation, so a list of waiting tasks must include the runs.
    include_cases = cases or status == "waiting"
    return TaskFilter(state=status, priority=priority, include_cases=include_cases, **_parse_filters(filters))


def build_wait_filter(role: str | None = None, kind: str | None = None, **filters: Unpack[ListFilters]) -> WaitFilter:
    """Validate the filters of a list of pending requests."""
    check_name("role", role)
    _check_choice("kind", kind, DECISIONS)
    return WaitFilter(roles=[role] if role else None, kinds=[kind] if kind else None, **_parse_filters(filters))


def build_conversation_filter(**filters: Unpack[ListFilters]) -> ConversationFilter:
    """Validate the filters of a conversation list."""
    return ConversationFilter(**_parse_filters(filters))


def build_call_filter(tool: str | None, outcome: str | None, **filters: Unpack[ListFilters]) -> CallFilter:
    """Validate the filters of the audit log."""
    return CallFilter(tool=tool, outcome=outcome, **_parse_filters(filters))


def build_spending_filter(priority: int | None = None, **filters: Unpack[ListFilters]) -> SpendingFilter:
    """Validate the filters of a usage query."""
    _check_choice("priority", priority, _PRIORITIES)
    return SpendingFilter(priority=priority, **_parse_filters(filters))


def _parse_filters(filters: ListFilters) -> dict[str, Any]:
    """Validate `filters`, and convert `since` and `until` to UTC datetimes."""
    if unknown_names := filters.keys() - ListFilters.__annotations__.keys():
        raise PerdureError(
            f"This list has no filter {min(unknown_names)!r}. See docs/guides/tenants.md for the supported filters."
        )
    check_name("tenant", filters.get("tenant"))
    check_name("user", filters.get("user"))
    check_name("agent", filters.get("agent"))
    check_labels(filters.get("labels"))
    return {
        **filters,
        "since": _parse_time_filter("since", filters.get("since")),
        "until": _parse_time_filter("until", filters.get("until")),
    }


def _parse_time_filter(name: str, value: TimeFilter | None) -> datetime | None:
    match value:
        case str():
            try:
                return to_utc(parse_time(value))
            except (PerdureError, OverflowError) as error:
                raise InvalidValueError(str(error), name) from None
        case timedelta():
            return get_utc_now() - value
    return to_utc(value) if value else None


def _check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    if value is not None and value not in choices:
        raise InvalidValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}.", name)


def _cut_page[T](rows: list[T], limit: int, get_cursor: Callable[[T], PageCursor]) -> Page[T]:
    """Build a page from a query for `limit + 1` rows. The extra row only shows that there is a next page."""
    if len(rows) <= limit:
        return Page(rows)
    return Page(rows[:limit], encode_cursor(get_cursor(rows[limit - 1])))


def _collect_votes(wait: WaitAction, earlier_waits: list[WaitAction]) -> list[Vote]:
    """Return the votes that count for `wait`, including the vote of an earlier round that edited the arguments."""
    edit_votes: list[Vote] = []
    for earlier_wait in earlier_waits:
        if earlier_wait.parent == wait.parent and earlier_wait.started_at < wait.started_at:
            edit_votes += [vote for vote in earlier_wait.votes if vote.arguments is not None]
    if edit_votes and edit_votes[-1].by in wait.input.get("approved_by", ()):
        return [edit_votes[-1], *wait.votes]
    return list(wait.votes)


def _create_pending_item(wait: WaitAction, root: TaskRecord, votes: list[Vote], redact: _Redactor) -> PendingItem:
    pending = wait.pending
    text = redact(pending.text)
    arguments = redact(pending.arguments)
    if arguments != pending.arguments and not text.startswith(PART_HIDDEN_NOTICE):
        text = f"{PART_HIDDEN_NOTICE} {text}"
    return PendingItem(
        **vars(replace(pending, text=text, arguments=arguments, user=root.user)),
        task_id=root.id,
        respond_to=wait.repair_workflow_id or root.id,
        agent=root.agent,
        tenant=root.tenant,
        labels=root.labels or {},
        since=wait.started_at,
        deadline=wait.deadline,
        votes=[replace(vote, text=redact(vote.text), arguments=redact(vote.arguments), note=None) for vote in votes],
    )

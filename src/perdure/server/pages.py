"""The routes of the inbox, runs and chat pages. They only read; the pages' scripts make changes through the API."""

import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any, get_args
from urllib.parse import quote, urlencode

from fastapi import APIRouter, Depends, Request
from starlette.responses import JSONResponse, RedirectResponse, Response

from perdure.client import lists
from perdure.client.pagination import PAGE_SIZE
from perdure.client.pattern_masker import PatternMasker
from perdure.client.views import task_page
from perdure.client.views.task_tree import TaskTree
from perdure.core.masking.placeholders import strip_tags
from perdure.core.masking.previews import redact_secrets
from perdure.core.payloads.contract import Pending
from perdure.core.payloads.files import FileInfo
from perdure.server.access import Caller, get_access
from perdure.server.authentication import get_authenticator
from perdure.server.backend import get_backend
from perdure.server.cookies import get_base_path, get_session_cookie
from perdure.server.errors import HttpError, create_not_found_error, translate_errors
from perdure.server.middleware import CALLER_SCOPE_KEY
from perdure.server.rendering import STATIC_FILES, SignInRequiredError, read_static_file, render_page
from perdure.server.schemas import PendingReply
from perdure.server.serializers import serialize_pending
from perdure.server.service import CallerService, is_waiting, parse_labels
from perdure.store.actions import ToolAction, Vote, WaitAction, filter_by_kind
from perdure.store.database import Database
from perdure.store.feedback import load_feedback
from perdure.store.files import FileMissingError, FileOwner, FileStore
from perdure.store.task_files import TaskFileStore
from perdure.store.tasks import TaskRecord, TaskStore

router = APIRouter()

_MAX_DETAIL_CHARS = 5000
_MAX_STEPS = 500
_MAX_TURNS = 200
_MAX_PREVIEW_BYTES = 20_000
_MAX_PREVIEWS = 5
_RUN_FILTER_NAMES = ("agent", "status", "user", "tenant", "label", "since", "until")


@dataclass(frozen=True)
class _ChatTurn:
    task: TaskRecord
    is_open: bool
    status: str
    pending: list[PendingReply]
    score: float | None  # the caller's own feedback


async def _create_session_service(request: Request) -> CallerService:
    try:
        caller = await get_authenticator(request).authenticate_session(get_session_cookie(request))
    except HttpError as error:
        if error.status_code == 401:
            raise SignInRequiredError() from None
        raise
    request.scope[CALLER_SCOPE_KEY] = caller

    backend = get_backend(request)
    service = CallerService(backend, await backend.get_connections(), caller)
    service.require_user()
    return service


SessionService = Annotated[CallerService, Depends(_create_session_service)]


@router.get("/")
async def redirect_to_inbox(request: Request) -> Response:
    """Make the inbox the home page."""
    return RedirectResponse(f"{get_base_path(request)}/inbox", 303)


@router.get("/health")
async def get_health() -> Response:
    """Respond to a liveness probe. Temporal and the database are ignored, because a restart would not fix them."""
    return JSONResponse({"state": "running"})


@router.get("/static/{name}")
async def get_static_file(name: str) -> Response:
    """Serve a script, stylesheet or icon. Pages add a version to its URL, so that browsers can cache it."""
    if name not in STATIC_FILES:
        raise create_not_found_error("page")
    media_type = STATIC_FILES[name].media_type
    return Response(read_static_file(name), media_type=media_type, headers={"Cache-Control": "max-age=86400"})


@router.get("/inbox")
async def show_inbox(request: Request, service: SessionService, after: str | None = None) -> Response:
    """Render the list of requests that the caller can decide, with none selected."""
    return render_page(request, "inbox.html", **await _load_inbox_context(service, after), selected_item=None)


@router.get("/inbox/{task_id:path}/{pending_id}")
async def show_inbox_item(
    request: Request, service: SessionService, task_id: str, pending_id: str, after: str | None = None
) -> Response:
    """Render the inbox with one request selected, which may already be decided or withdrawn."""
    caller = service.caller
    connections = service.connections
    root_task, wait = await service.find_wait(task_id, pending_id)
    access = get_access(caller, root_task, wait.pending)
    if not (access.can_decide or access.can_view_details):
        raise create_not_found_error("request")

    [item] = await connections.lists.create_pending_items([wait])
    [summary] = await connections.lists.summarize_tasks([root_task])
    files = await TaskFileStore(connections.database, root_task).list_files(until=wait.started_at)
    # Editing a call's arguments, or a second approval rule, creates another wait for the same call.
    task_waits = await connections.ledger.list_waits([root_task.key], include_decided=True)
    sibling_waits = [other for other in task_waits if other.parent == wait.parent and other.key != wait.key]

    timeline = None
    earlier_votes = []
    if access.can_view_details:
        timeline = await _build_timeline_before_wait(connections.database, caller, root_task, wait)
        earlier_votes = _list_earlier_votes(sibling_waits, wait, item.votes)

    return render_page(
        request,
        "inbox.html",
        **await _load_inbox_context(service, after),
        selected_item=serialize_pending(caller, root_task, item, root_task.id),
        goal=summary.goal,
        is_open=is_waiting(wait, root_task),
        decision=wait.response,
        successor=_find_successor(caller, root_task, sibling_waits),
        earlier_votes=earlier_votes,
        can_view_run=get_access(caller, root_task).can_view,
        files=await _load_file_previews(connections.database, root_task, files),
        timeline=timeline,
    )


@router.get("/runs")
async def show_runs(request: Request, service: SessionService, after: str | None = None) -> Response:
    """Render the list of tasks, with the filter form. An invalid filter is reported on the same page."""
    form_values = {name: request.query_params.get(name, "").strip() for name in _RUN_FILTER_NAMES}
    filters = lists.parse_owner_options(form_values["tenant"] or None, form_values["user"] or None) | {
        "agent": form_values["agent"] or None,
        "labels": parse_labels(form_values["label"].split()),
        "since": form_values["since"] or None,
        "until": form_values["until"] or None,
    }
    context: dict[str, Any] = {"form_values": form_values, "states": get_args(lists.TaskState)}
    try:
        page = await service.list_tasks(form_values["status"] or None, PAGE_SIZE, after, **filters)
    except HttpError as error:
        return render_page(request, "runs.html", status=422, error_message=error.detail, **context)

    next_query = urlencode(form_values | {"after": page.next}) if page.next else None
    return render_page(request, "runs.html", error_message=None, runs=page.items, next_query=next_query, **context)


@router.get("/runs/{task_id:path}")
async def show_run(request: Request, service: SessionService, task_id: str) -> Response:
    """Render one task. Operators get its timeline, and other users get only the names of its tools."""
    connections = service.connections
    detail = await service.get_task_detail(task_id)
    task = await service.find_task(task_id)
    record = task.record
    context: dict[str, Any] = {"answer": None, "timeline": None, "tools": [], "web_ui": None, "undoable": False}

    if record and detail.result:
        context["answer"] = await _mask_answer(connections.tasks, record)
    if record and task.access.can_view_details:
        tree = await TaskTree.from_record(connections.database, record)
        context["timeline"] = task_page.build_timeline(tree, _MAX_DETAIL_CHARS, max_steps=_MAX_STEPS)
        context["undoable"] = bool(detail.result) and await _has_undoable_write(connections.tasks, tree)
    elif record:
        tool_calls = await connections.ledger.list_tool_calls(record, limit=_MAX_STEPS)
        context["tools"] = [(tool_call.name, tool_call.status) for tool_call in tool_calls]

    temporal_ui_url = service.backend.settings.temporal_ui_url
    if temporal_ui_url and task.access.can_view_details:
        namespace = connections.client.temporal.namespace
        context["web_ui"] = f"{temporal_ui_url}/namespaces/{namespace}/workflows/{quote(task_id, safe='')}"

    output_files = await TaskFileStore(connections.database, record).list_output_files() if record else []
    files = [(file, None) for file in dict.fromkeys([*detail.files, *output_files])]
    return render_page(request, "run.html", task=detail, files=files, **context)


@router.get("/chat")
async def start_chat(request: Request, service: SessionService) -> Response:
    """Redirect a signed-in user to a new conversation with a random name."""
    return RedirectResponse(f"{get_base_path(request)}/chat/{uuid.uuid4().hex[:16]}", 303)


@router.get("/chat/{conversation:path}")
async def show_chat(request: Request, service: SessionService, conversation: str, after: str | None = None) -> Response:
    """Render one of the caller's conversations, beside the list of their others."""
    caller = service.caller
    turns = await _load_chat_turns(service, conversation)
    with translate_errors(422):
        conversation_filter = lists.build_conversation_filter(tenant=caller.tenant, user=caller.user)
        conversations = await service.connections.lists.list_conversations(conversation_filter, PAGE_SIZE, after)
    return render_page(
        request,
        "chat.html",
        name=conversation,
        turns=turns,
        conversations=conversations,
        agents=service.backend.agents,
        agent=turns[-1].task.agent if turns else None,
    )


async def _load_inbox_context(service: CallerService, cursor: str | None) -> dict[str, Any]:
    page = await service.list_pending(None, ["approval", "question", "unknown_outcome"], PAGE_SIZE, cursor)
    return {"items": page.items, "next_cursor": page.next, "after": cursor}


async def _load_chat_turns(service: CallerService, conversation: str) -> list[_ChatTurn]:
    turns = await service.list_turns(conversation, service.owner, _MAX_TURNS)
    feedback_by_task = await load_feedback(service.connections.database, [task.key for _, task in turns])

    chat_turns = []
    for turn, task in turns:
        is_open = bool(turn.state)
        open_waits = await service.list_open_waits(task) if is_open else []
        own_scores = (feedback.score for feedback in feedback_by_task[task.key] if feedback.by == service.caller.user)
        chat_turns.append(
            _ChatTurn(
                task=task,
                is_open=is_open,
                status=turn.display_status,
                pending=[serialize_pending(service.caller, task, item, task.id) for item in open_waits],
                score=next(own_scores, None),
            )
        )
    return chat_turns


def _find_successor(caller: Caller, root_task: TaskRecord, sibling_waits: list[WaitAction]) -> Pending | None:
    """Return an open request for the same tool call that `caller` can decide."""
    for sibling in sibling_waits:
        if is_waiting(sibling, root_task) and get_access(caller, root_task, sibling.pending).can_decide:
            return sibling.pending
    return None


def _list_earlier_votes(sibling_waits: list[WaitAction], wait: WaitAction, current_votes: list[Vote]) -> list[Vote]:
    """Return the votes of the call's earlier approval rounds, except those that were carried over to `wait`."""
    current_vote_times = {vote.at for vote in current_votes}
    earlier_waits = [sibling for sibling in sibling_waits if sibling.started_at < wait.started_at]
    return [vote for sibling in earlier_waits for vote in sibling.votes if vote.at not in current_vote_times]


async def _mask_answer(task_store: TaskStore, task: TaskRecord) -> str:
    """Return the stored answer without secrets. They are restored only in the user's own result and chat."""
    masker = await PatternMasker.load(task_store, [task])
    return str(strip_tags(redact_secrets(masker.mask_text(task.answer or ""))))


async def _build_timeline_before_wait(
    database: Database, caller: Caller, root_task: TaskRecord, wait: WaitAction
) -> task_page.Timeline:
    tree = await TaskTree.from_record(database, root_task)
    if get_access(caller, root_task).can_view_details:
        steps = [step for step in tree.steps if step.started_at < wait.started_at and step.key != wait.parent]
    else:
        tool_calls = _list_calls_visible_to_approver(caller, root_task, tree, wait)
        steps = [replace(tool_call.without_metadata(), task=root_task.key) for tool_call in tool_calls]

    truncated_tree = replace(tree, task=replace(tree.task, ended_at=wait.started_at), steps=steps)
    return task_page.build_timeline(truncated_tree, _MAX_DETAIL_CHARS, max_steps=_MAX_STEPS)


def _list_calls_visible_to_approver(
    caller: Caller, root_task: TaskRecord, tree: TaskTree, wait: WaitAction
) -> list[ToolAction]:
    """Return the tool calls that ended before `wait`, except those that needed the approval of another role.

    An approver sees no model calls, because they contain the user's memories and the hidden tool calls.
    """
    hidden_keys = {wait.parent}
    for other_wait in filter_by_kind(WaitAction, tree.steps):
        if not get_access(caller, root_task, other_wait.pending).can_view_details:
            hidden_keys.add(other_wait.parent)
    return [
        tool_call
        for tool_call in filter_by_kind(ToolAction, tree.steps)
        if tool_call.ended_at and tool_call.ended_at <= wait.started_at and tool_call.key not in hidden_keys
    ]


async def _load_file_previews(
    database: Database, root_task: TaskRecord, files: list[FileInfo]
) -> list[tuple[FileInfo, str | None]]:
    """Pair each file with its text if it is among the newest small text files, and otherwise with None."""
    file_store = FileStore(database)
    owner = FileOwner(root_task.tenant, root_task.user)
    small_text_files = [
        file for file in files if file.media_type.startswith("text/") and file.size <= _MAX_PREVIEW_BYTES
    ]
    previews = {}
    for file in small_text_files[-_MAX_PREVIEWS:]:
        with suppress(FileMissingError, UnicodeDecodeError):
            previews[file] = (await file_store.get_file(file.id, owner)).data.decode()
    return [(file, previews.get(file)) for file in files]


async def _has_undoable_write(task_store: TaskStore, tree: TaskTree) -> bool:
    """Return whether any write is still in effect whose tool had an `undo` in its task's pinned definition."""
    tool_calls = filter_by_kind(ToolAction, tree.steps)
    writes = [tool_call for tool_call in tool_calls if tool_call.is_write and tool_call.status == "succeeded"]
    records = await task_store.get_tasks({write.task for write in writes})
    definition_keys = {record.definition for record in records.values()}
    definitions = {key: await task_store.get_pinned_definition(key) for key in definition_keys}

    for write in writes:
        if record := records.get(write.task):
            tool_specs = definitions[record.definition]["agents"][record.agent].get("tools", {})
            if tool_specs.get(write.name, {}).get("undo"):
                return True
    return False

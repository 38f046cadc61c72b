"""The REST routes under /v1.

A route's docstring is its description in the OpenAPI document. Its operation id is derived from `name=`, or else from
the function's name, so renaming either breaks generated clients.
"""

from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Header, Path, Query, Request, Response
from fastapi.security import HTTPBearer
from starlette.datastructures import UploadFile

from perdure.app.file import File
from perdure.client import lists
from perdure.client.lists import ListFilters
from perdure.client.pagination import MAX_PAGE_SIZE, PAGE_SIZE, ConversationSummary
from perdure.core.payloads.contract import PendingKind, check_steering
from perdure.core.payloads.files import MAX_FILE_BYTES, FileInfo
from perdure.server import schemas
from perdure.server.access import get_access
from perdure.server.backend import enforce_temporal_timeout, get_backend
from perdure.server.errors import HttpError, create_not_found_error, translate_errors
from perdure.server.middleware import CALLER_SCOPE_KEY
from perdure.server.schemas import CompletedReply, ListReply, StatusReply
from perdure.server.serializers import serialize_turn
from perdure.server.service import CallerService, parse_labels
from perdure.server.streams import StreamRegistry
from perdure.store.files import FileOwner

_GENERIC_MEDIA_TYPE = "application/octet-stream"
# A browser executes none of these types. A file of any other type is served as `_GENERIC_MEDIA_TYPE`.
_SAFE_MEDIA_TYPES = {
    *("image/png", "image/jpeg", "image/gif", "image/webp"),
    *("application/pdf", "application/json", "text/plain", "text/csv"),
}
_UPLOAD_FORM_SCHEMA = {
    "type": "object",
    "required": ["file"],
    "properties": {"file": {"type": "string", "format": "binary"}},
}
_UPLOAD_REQUEST_BODY = {"required": True, "content": {"multipart/form-data": {"schema": _UPLOAD_FORM_SCHEMA}}}
_ERROR_RESPONSES: dict[int | str, Any] = {
    status: {"model": schemas.ErrorReply} for status in (400, 401, 403, 404, 409, 413, 422, 429, 503)
}

# `SecurityMiddleware` authenticates the request. This dependency only adds the scheme to the OpenAPI document.
router = APIRouter(prefix="/v1", responses=_ERROR_RESPONSES, dependencies=[Depends(HTTPBearer(auto_error=False))])


async def _create_service(request: Request) -> CallerService:
    backend = get_backend(request)
    return CallerService(backend, await backend.get_connections(), request.scope[CALLER_SCOPE_KEY])


async def _parse_filters(
    tenant: Annotated[str | None, Query(description="For staff.")] = None,
    user: str | None = None,
    agent: str | None = None,
    label: Annotated[list[str] | None, Query(description="NAME=VALUE")] = None,
    since: Annotated[str | None, Query(description="An ISO 8601 time, or an age such as 7d.")] = None,
    until: str | None = None,
) -> ListFilters:
    labels = parse_labels(label or ())
    return lists.parse_owner_options(tenant, user) | {"agent": agent, "labels": labels, "since": since, "until": until}


Service = Annotated[CallerService, Depends(_create_service)]
Filters = Annotated[ListFilters, Depends(_parse_filters)]
TaskId = Annotated[str, Path(alias="id", description="A task_id.")]
ResourceId = Annotated[str, Path(alias="id")]
Priority = Annotated[int | None, Query(ge=1, le=5)]
TenantParameter = Annotated[str | None, Query(description="For staff. Empty means no tenant.")]
PageSize = Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)]


@router.get("/agents")
async def list_agents(service: Service) -> ListReply[schemas.AgentReply]:
    """List the public agents, whose tasks can be started."""
    service.require_user()
    agents = service.backend.agents.values()
    return ListReply(items=[schemas.AgentReply(name=agent.name, description=agent.description) for agent in agents])


@router.post("/tasks", status_code=202)
async def start_task(service: Service, body: schemas.StartBody) -> StatusReply:
    """Start a task for the caller. A request with the `id` of an earlier one returns that task instead."""
    return await service.start_task(body)


@router.get("/tasks")
async def list_tasks(
    service: Service,
    filters: Filters,
    status: lists.TaskState | None = None,
    priority: Priority = None,
    limit: PageSize = PAGE_SIZE,
    after: str | None = None,
) -> ListReply[schemas.TaskReply]:
    """List the tasks that the caller can view, newest first."""
    page = await service.list_tasks(status, limit, after, priority, **filters)
    return ListReply(items=page.items, next=page.next)


@router.get(
    "/tasks/{id:path}/events", response_class=Response, responses={200: {"content": {"text/event-stream": {}}}, 204: {}}
)
async def follow_task(
    request: Request, service: Service, task_id: TaskId, last_event_id: Annotated[str | None, Header()] = None
) -> Response:
    """Stream server-sent events, from the task's start or after Last-Event-ID. After the `done` event, return 204."""
    stream_registry: StreamRegistry = request.app.state.stream_registry
    task = await service.find_task(task_id, confirm_latest=True)
    return stream_registry.open_stream(service, task, last_event_id)


@router.post("/tasks/{id:path}/respond", name="respond")
async def submit_response(service: Service, task_id: TaskId, body: schemas.RespondBody) -> CompletedReply:
    """Decide or vote on a pending request."""
    await service.submit_response(task_id, body)
    return CompletedReply(status="recorded")


@router.post("/tasks/{id:path}/steer", status_code=202, name="steer")
async def steer_task(service: Service, task_id: TaskId, body: schemas.SteerBody) -> StatusReply:
    """Send a message to a running task, for its next model call."""
    await service.find_task(task_id, confirm_latest=True)
    await service.enforce_rate_limit()
    with translate_errors(422, "text"):
        check_steering(body.text)
    with translate_errors(409):
        async with enforce_temporal_timeout():
            await service.connections.client.task(task_id).steer(body.text)
    return StatusReply(task_id=task_id, status="running")


@router.post("/tasks/{id:path}/cancel", status_code=202, name="cancel")
async def cancel_task(service: Service, task_id: TaskId, body: schemas.CancelBody | None = None) -> StatusReply:
    """Cancel a task, or a single running tool call."""
    task = await service.find_task(task_id, confirm_latest=True)
    action_id = body.action if body else None
    if action_id is not None and not task.access.can_view_details:
        raise create_not_found_error("call")
    with translate_errors(409):
        async with enforce_temporal_timeout():
            await service.connections.client.task(task_id).cancel(action_id, by=service.caller.user)
    return StatusReply(task_id=task_id, status="cancelling" if action_id is None else "running")


@router.post("/tasks/{id:path}/undo", status_code=202, name="undo")
async def undo_task(service: Service, task_id: TaskId) -> StatusReply:
    """Start compensating the side effects of a task that has ended. Requires the role `operator`."""
    await service.start_undo(task_id)
    return StatusReply(task_id=task_id, status="undoing")


@router.post("/tasks/{id:path}/feedback", name="give_feedback")
async def submit_feedback(service: Service, task_id: TaskId, body: schemas.FeedbackBody) -> CompletedReply:
    """Rate a task that has ended."""
    task = await service.find_task(task_id)
    if not task.record:
        raise HttpError(409, "The task has not ended.")
    await service.enforce_rate_limit()
    with translate_errors(409):
        async with enforce_temporal_timeout():
            await service.connections.client.task(task_id).feedback(body.score, body.text, by=service.caller.user)
    return CompletedReply(status="recorded")


@router.get("/tasks/{id:path}")
async def get_task(service: Service, task_id: TaskId) -> schemas.TaskDetailReply:
    """Get a task with its pending requests. `result` is null until the task has ended."""
    return await service.get_task_detail(task_id)


@router.get("/pending")
async def list_pending(
    service: Service,
    filters: Filters,
    role: str | None = None,
    kind: PendingKind | None = None,
    limit: PageSize = PAGE_SIZE,
    after: str | None = None,
) -> ListReply[schemas.PendingReply]:
    """List the pending requests that the caller can decide, oldest first."""
    page = await service.list_pending(role, [kind] if kind else None, limit, after, **filters)
    return ListReply(items=page.items, next=page.next)


@router.post("/complete", name="complete")
async def complete_call(service: Service, body: schemas.CompleteBody, tenant: TenantParameter = None) -> CompletedReply:
    """Report the result of a deferred call, or an error if it had no effect. Requires the role `webhook`."""
    owner = FileOwner(service.resolve_tenant(tenant), None)
    if not get_access(service.caller, owner).can_complete:
        raise create_not_found_error("route")
    client = service.connections.client
    with translate_errors(422, "result"):
        async with enforce_temporal_timeout():
            status = await client.complete(body.reference, body.result, error=body.error, tenant=owner.tenant)
    return CompletedReply(status=status)


@router.post("/files", status_code=201, openapi_extra={"requestBody": _UPLOAD_REQUEST_BODY})
async def upload_file(request: Request, service: Service) -> FileInfo:
    """Store a file. To attach it to a task, pass its `id` in the task's `files`."""
    service.require_user()
    await service.enforce_rate_limit()

    # The form is not a parameter, because FastAPI would read it before the checks above.
    async with request.form(max_files=1) as form:
        upload = form.get("file")
        if not isinstance(upload, UploadFile):
            raise HttpError(422, "Send a multipart form, with the file in its field `file`.", "file")
        if (upload.size or 0) > MAX_FILE_BYTES:
            raise HttpError(413, f"The file is over {MAX_FILE_BYTES // 10**6} MB.", "file")
        content = await upload.read()

    # Clients send the generic type when they do not know the real one, which `File` then infers from the name.
    media_type = None if upload.content_type == _GENERIC_MEDIA_TYPE else upload.content_type
    with translate_errors(422, "file"):
        file = File(upload.filename or "file", media_type, content)
        return await service.connections.client.upload(file, tenant=service.owner.tenant, user=service.owner.user)


@router.get("/files/{id}", response_class=Response, responses={200: {"content": {"*/*": {}}}})
async def download_file(service: Service, file_id: ResourceId) -> Response:
    """Download a file as an attachment."""
    file = await service.get_file(file_id)
    is_safe = file.media_type.partition(";")[0] in _SAFE_MEDIA_TYPES
    headers = {
        "Content-Type": file.media_type if is_safe else _GENERIC_MEDIA_TYPE,
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.name, safe='')}",
        "Content-Security-Policy": "sandbox; default-src 'none'",
    }
    return Response(file.data, headers=headers)


@router.get("/conversations")
async def list_conversations(
    service: Service, filters: Filters, limit: PageSize = PAGE_SIZE, after: str | None = None
) -> ListReply[ConversationSummary]:
    """List the conversations that the caller can view, most recently active first."""
    with translate_errors(422):
        conversation_filter = lists.build_conversation_filter(**service.scope_filters(filters))
        page = await service.connections.lists.list_conversations(conversation_filter, limit, after)
    visible_items = [summary for summary in page.items if get_access(service.caller, summary).can_view]
    return ListReply(items=visible_items, next=page.next)


@router.get("/conversations/{id:path}")
async def get_conversation(
    service: Service,
    conversation: ResourceId,
    user: Annotated[str | None, Query(description="For operators.")] = None,
    tenant: TenantParameter = None,
    turns: PageSize = MAX_PAGE_SIZE,
) -> schemas.ConversationReply:
    """Get the messages of a conversation's last turns. A turn that has not ended has no assistant message."""
    owner = FileOwner(service.resolve_tenant(tenant), user or service.owner.user)
    messages = []
    for turn, task in await service.list_turns(conversation, owner, turns):
        messages += serialize_turn(turn, task)
    if not messages:
        raise create_not_found_error("conversation")
    return schemas.ConversationReply(conversation=conversation, messages=messages)


@router.get("/usage")
async def get_usage(
    service: Service,
    filters: Filters,
    group_by: Annotated[
        str | None, Query(alias="by", description="tenant, user, agent, model, priority, day, month or label:NAME")
    ] = None,
    priority: Priority = None,
) -> schemas.UsageReply:
    """Get token counts and cost. Requires the role `operator`."""
    scoped_filters = service.scope_filters(filters)
    owner = FileOwner(scoped_filters.get("tenant"), scoped_filters.get("user"))
    if not get_access(service.caller, owner).can_view_details:
        raise create_not_found_error("route")
    with translate_errors(422):
        spending_filter = lists.build_spending_filter(priority, **scoped_filters)
        usage = await service.connections.lists.get_usage(spending_filter, group_by)
    return schemas.UsageReply.model_validate(usage)

"""`ScriptedModel`: a mock model that is served over HTTP, and validates requests as strictly as real providers do."""

import json
import re
import socket
import threading
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from weakref import WeakSet

from perdure.app.model import Model
from perdure.core.errors import PerdureError
from perdure.core.payloads.names import JOBS, PURPOSE_HEADER
from perdure.core.utils.text import describe_error, to_text


@dataclass(frozen=True)
class ScriptedCall:
    """A tool call in a script. Create one with `call`."""

    tool: str
    arguments: dict[str, Any]


def call(tool: str, /, **arguments: Any) -> ScriptedCall:
    """Create a scripted reply that calls a tool. A list of them is one reply with several calls.

    Args:
        tool: The tool's name.
        **arguments: The call's arguments.

    Returns:
        A reply for `ScriptedModel`.
    """
    return ScriptedCall(tool, arguments)


@dataclass(frozen=True)
class Raw:
    """A scripted HTTP response, which is sent unchanged.

    Args:
        body: A JSON body, or a list of server-sent events. A function in the list is called when it is reached, which
            lets a test delay the remaining events.
        status: The HTTP status code.
        headers: Additional response headers.
    """

    body: dict[str, Any] | list[Any]
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    """A request that the scripted model received.

    Args:
        body: The JSON body.
        headers: The HTTP headers, by lower-case name.
    """

    body: dict[str, Any]
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def purpose(self) -> str | None:
        """The purpose of an auxiliary call, such as "plan" or "remember". It is None for an agent's own step."""
        return self.headers.get(PURPOSE_HEADER.lower())

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The chat messages, each with a `role` and a `content`."""
        return list(self.body.get("messages", ()))

    @property
    def tools(self) -> list[str]:
        """The names of the tools that the model may call. It is empty if `tool_choice` is "none"."""
        declared_tools = () if self.body.get("tool_choice") == "none" else self.body.get("tools", ())
        return [tool.get("function", tool)["name"] for tool in declared_tools]

    @property
    def results(self) -> list[str]:
        """The texts of the tool results, oldest first."""
        return [message["content"] for message in self.messages if message["role"] == "tool"]

    @property
    def last(self) -> str:
        """The text of the newest message."""
        return to_text(self.messages[-1]["content"])

    @property
    def text(self) -> str:
        """The text of all messages, joined by line breaks."""
        return "\n".join(to_text(message.get("content") or "") for message in self.messages)


Reply = str | dict[str, Any] | ScriptedCall | Sequence[str | ScriptedCall] | Raw
Scripted = Reply | Callable[[Request], Reply]

# For each JSON format that a job requests: a field that identifies the format, and a reply that changes nothing.
_REVIEW_FIELDS = ("goal", "decisions", "process", "tools", "quality", "analysis", "root_cause", "improvement", "lesson")
_NEUTRAL_REPLIES_BY_FIELD: dict[str, dict[str, Any]] = {
    "facts": {"facts": []},
    "relation": {"relation": "unrelated", "old": []},
    "lesson": dict.fromkeys(_REVIEW_FIELDS, ""),
}


class ScriptedModel:
    """A mock model that returns scripted replies in order. Enter it, or pass it to a `Harness`, to start its server.

    Args:
        *replies: Each is a text, a dict (sent as JSON), a `call`, a list of texts and calls, a `Raw` response, or a
            function from a `Request` to one of these. If the last reply is a function, it handles all later requests.
        **jobs: One reply for all requests of a job that runs after the answer: `summarise`, `remember`, `reflect` or
            `grade`. A job without one consumes the next of `replies` only if that is the final function, or JSON in
            the format that the job requests. Otherwise the job receives a reply that changes nothing.

    Attributes:
        requests: The requests that the model has received, oldest first.

    Raises:
        PerdureError: A keyword argument is not the name of a job.
    """

    def __init__(self, *replies: Scripted, **jobs: Scripted) -> None:
        if unknown_jobs := jobs.keys() - JOBS:
            raise PerdureError(
                f"ScriptedModel takes replies for {', '.join(JOBS)} by name, but not {min(unknown_jobs)}."
            )
        self.requests: list[Request] = []
        self._job_replies = jobs
        self._replies = deque(replies)
        self._lock = threading.Lock()
        self._server: _Server | None = None

    def __enter__(self) -> Self:
        self._server = _Server(("127.0.0.1", 0), type("Handler", (_Handler,), {"model": self}))
        self._server.thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._server:
            self._server.stop()

    @property
    def url(self) -> str:
        """The base URL of the running server."""
        assert self._server, "enter the ScriptedModel first, or give it to a Harness"
        return f"http://127.0.0.1:{self._server.server_port}/v1"

    @property
    def env(self) -> dict[str, str]:
        """The environment variables that make a worker in another process use this model."""
        return {"PERDURE_MODEL": "openai-chat:scripted", "OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": "unused"}

    def model(self, name: str = "openai-chat:scripted", **options: Any) -> Model:
        """Create a `Model` that points at this server.

        Args:
            name: The model's name, whose provider prefix selects the API format.
            **options: Other options of `Model`, such as `price`.

        Returns:
            The model, for an agent or a `Harness`.
        """
        return Model(name, base_url=self.url, **options)

    def _create_response(self, request: Request, *, is_chat_api: bool) -> Raw:
        with self._lock:
            self.requests.append(request)
            transcript_error = _find_transcript_error(request) if is_chat_api else None
            if transcript_error:
                return _build_rejection(transcript_error)
            reply = self._take_next_reply(request)
            if reply is None:
                return _build_rejection(f"the script has no reply for request {len(self.requests)}; add one to it")
        try:
            reply = reply(request) if callable(reply) else reply
        except Exception as error:
            return _build_rejection(f"the script raised {describe_error(error)}")
        return reply if isinstance(reply, Raw) else _build_completion(request, reply)

    def _take_next_reply(self, request: Request) -> Scripted | None:
        replies = self._replies
        job = request.purpose if request.purpose in JOBS else None
        if job in self._job_replies:
            return self._job_replies[job]
        if len(replies) == 1 and callable(replies[0]):
            return replies[0]
        if not job:
            return replies.popleft() if replies else None
        system_prompt = to_text(request.messages[0]["content"]) if job != "summarise" else ""
        format_field = next(
            (name for name in (*_NEUTRAL_REPLIES_BY_FIELD, "meets") if f'"{name}":' in system_prompt), None
        )
        if (
            format_field
            and replies
            and isinstance(replies[0], dict | str)
            and f'"{format_field}":' in to_text(replies[0])
        ):
            return replies.popleft()
        # An unscripted summary repeats the turns. A verdict has no neutral value, so it has no default.
        return request.last if job == "summarise" else _NEUTRAL_REPLIES_BY_FIELD.get(format_field or "")


def _build_rejection(message: str) -> Raw:
    return Raw({"error": {"message": message, "type": "invalid_request_error"}}, 400)


def _find_transcript_error(request: Request) -> str | None:
    """Return the reason why a real provider would reject the request's messages, or None."""
    call_ids: set[str] = set()
    unanswered_ids: list[str] = []
    previous_role = None
    if not all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in request.tools):
        return "a tool's name is not valid"
    for index, message in enumerate(request.messages):
        role = message["role"]
        calls = message.get("tool_calls") or []
        if role in ("system", "developer") and index:
            return "only the first message may be a system message"
        if not (message.get("content") or calls):
            return f"message {index} is empty"
        if role == "tool":
            if message["tool_call_id"] not in unanswered_ids:
                return f"message {index} answers no call"
            unanswered_ids.remove(message["tool_call_id"])
        elif unanswered_ids or role == previous_role:
            return f"message {index} is out of turn"
        for tool_call in calls:
            if not tool_call["id"] or tool_call["id"] in call_ids:
                return f"a call in message {index} has no id of its own"
            call_ids.add(tool_call["id"])
            unanswered_ids.append(tool_call["id"])
        previous_role = role
    return None if previous_role in ("user", "tool") and not unanswered_ids else "the last message asks for no reply"


def _build_completion(
    request: Request, reply: str | dict[str, Any] | ScriptedCall | Sequence[str | ScriptedCall]
) -> Raw:
    """Convert `reply` to a Chat Completions response, streamed if the request asks for that."""
    parts = [reply] if isinstance(reply, str | dict | ScriptedCall) else reply
    text = "".join(to_text(part) for part in parts if not isinstance(part, ScriptedCall))
    calls = [
        {
            "id": f"call_{uuid.uuid4().hex[:12]}",
            "type": "function",
            "function": {"name": part.tool, "arguments": json.dumps(part.arguments)},
        }
        for part in parts
        if isinstance(part, ScriptedCall)
    ]
    message = {"role": "assistant", "content": text or None, **({"tool_calls": calls} if calls else {})}
    input_tokens = len(json.dumps([request.messages, request.body.get("tools")], ensure_ascii=False)) // 4
    max_tokens = request.body.get("max_completion_tokens") or request.body.get("max_tokens") or 10**9
    output_tokens = min(len(json.dumps(message)) // 4, max_tokens)
    usage = {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
    }
    common_fields = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": 1, "model": request.body["model"]}
    finish_reason = "tool_calls" if calls else "stop"
    if not request.body.get("stream"):
        choices = [{"index": 0, "message": message, "finish_reason": finish_reason}]
        return Raw({**common_fields, "object": "chat.completion", "choices": choices, "usage": usage})
    deltas: list[dict[str, Any]] = [
        {"role": "assistant"},
        *({"content": word} for word in re.findall(r"\s+|\S+", text)),
    ]
    deltas += [{"tool_calls": [{"index": index, **tool_call}]} for index, tool_call in enumerate(calls)]
    chunks: list[dict[str, Any]] = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    chunks += [
        {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]},
        {"choices": [], "usage": usage},
    ]
    return Raw([*({**common_fields, "object": "chat.completion.chunk", **chunk} for chunk in chunks), "[DONE]"])


def _encode_event(data: Any) -> bytes:
    event_line = f"event: {data['type']}\n" if isinstance(data, dict) and "type" in data else ""
    return f"{event_line}data: {to_text(data)}\n\n".encode()


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, *arguments: Any) -> None:
        self._connections: WeakSet[socket.socket] = WeakSet()
        self._is_stopping = False
        self.thread = threading.Thread(target=self._serve_requests, daemon=True)
        super().__init__(*arguments)

    def _serve_requests(self) -> None:
        """`serve_forever` would poll, and `shutdown` would wait for its next poll."""
        while not self._is_stopping:
            self.handle_request()

    def stop(self) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            socket.create_connection(("127.0.0.1", self.server_port)).close()  # wakes the thread
            self.thread.join()
            self.server_close()

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connections.add(request)
        super().process_request(request, client_address)

    def server_close(self) -> None:
        """Also close the connections. Each one that a client keeps open would otherwise keep a thread alive."""
        super().server_close()
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RD)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignore the error. A worker that is killed or cancelled disconnects, which is expected."""


class _Handler(BaseHTTPRequestHandler):
    model: ScriptedModel
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = Request(body, {name.lower(): value for name, value in self.headers.items()})
        response = self.model._create_response(request, is_chat_api=self.path.endswith("/chat/completions"))
        if isinstance(response.body, list):
            content_type = "text/event-stream"
            parts = [event if callable(event) else _encode_event(event) for event in response.body]
        else:
            content_type = "application/json"
            parts = [json.dumps(response.body).encode()]
        content_length = sum(len(part) for part in parts if isinstance(part, bytes))
        with suppress(OSError):
            self.send_response(response.status)
            for name, value in {
                "Content-Type": content_type,
                "Content-Length": content_length,
                **response.headers,
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            for part in parts:
                if isinstance(part, bytes):
                    self.wfile.write(part)
                else:
                    part()

    def log_message(self, format: str, *args: Any) -> None:
        pass

"""The `before_model` and `after_model` middleware hooks of a model call."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

from pydantic_ai import messages as ai_messages

from perdure.app.middleware import ModelMessage, ModelReply, ModelRequest, ToolCall
from perdure.core.errors import Denied, PerdureError
from perdure.core.hooks.calling import Hook, HookError
from perdure.core.utils.text import compute_digest, count_bytes, replace_surrogates
from perdure.model.attempts import AttemptLog
from perdure.model.protocols import ParsedReply
from perdure.runtime import middleware
from perdure.store.actions import Action, MiddlewareAction
from perdure.store.exchange import MESSAGE_OVERHEAD_BYTES, RequestedCall
from perdure.tools import catalog

_ROLES_BY_PART_TYPE: dict[type, Any] = {
    ai_messages.SystemPromptPart: "system",
    ai_messages.UserPromptPart: "user",
    ai_messages.ToolReturnPart: "tool",
    ai_messages.TextPart: "assistant",
}


class ModelMiddlewareError(PerdureError):
    """Middleware denied a model call or its reply, or failed. No fallback model is tried."""


@dataclass
class FilteredRequest:
    """The messages after the `before_model` hooks, and the bytes by which the hooks increased their size."""

    messages: list[ai_messages.ModelMessage]
    added_bytes: int = 0


@dataclass
class ModelMiddleware:
    """Runs the hooks of one model call, and records their decisions so that a retry does not run them again."""

    attempts: AttemptLog
    before_hooks: list[Hook]
    after_hooks: list[Hook]
    _decisions_by_key: dict[str, Action] = field(default_factory=dict)

    @classmethod
    async def load_hooks(cls, attempts: AttemptLog) -> ModelMiddleware:
        """Find the hooks that apply to the task.

        Raises:
            ModelMiddlewareError: An earlier attempt's reply was denied. Another call would be billed again.
        """
        runtime = attempts.runtime
        before_hooks = await middleware.get_middleware_hooks(runtime, attempts.task, "before_model")
        after_hooks = await middleware.get_middleware_hooks(runtime, attempts.task, "after_model")
        instance = cls(attempts, before_hooks, after_hooks)
        if after_hooks:
            denial_key = instance._create_decision("after_model", "denied").key
            if denial_action := await runtime.ledger.get_action(denial_key):
                raise _create_denial_error(denial_action)
        return instance

    async def filter_request(
        self, model_name: str, messages: list[ai_messages.ModelMessage], tool_names: list[str]
    ) -> FilteredRequest:
        """Apply the `before_model` hooks to `messages`."""
        if not self.before_hooks:
            return FilteredRequest(messages)
        hook_messages = _convert_to_hook_messages(messages)
        texts_digest = compute_digest([message.text for message in hook_messages])
        new_decision: Action = self._create_decision("before_model", model_name, texts_digest, tool_names)
        ledger = self.attempts.runtime.ledger

        decision = self._decisions_by_key.get(new_decision.key) or await ledger.get_action(new_decision.key)
        if not decision:
            request = ModelRequest(model_name, self.attempts.request.purpose, hook_messages, tuple(tool_names))
            try:
                filtered_request = await self._run_hooks(self.before_hooks, request)
                new_decision.output = _diff_messages(hook_messages, filtered_request.messages) or None
            except Denied as denial:
                new_decision.status = "failed"
                new_decision.output = middleware.get_denial_reason(denial)
            decision = await ledger.record_action(new_decision)
        self._decisions_by_key[new_decision.key] = decision

        if decision.status == "failed":
            raise _create_denial_error(decision)
        return _apply_diff(messages, hook_messages, decision.output) if decision.output else FilteredRequest(messages)

    async def filter_reply(self, model_name: str, reply: ParsedReply) -> ParsedReply:
        """Apply the `after_model` hooks. The call's own row stores the final text, so only a change gets a row here."""
        if not (self.after_hooks and (reply.text or reply.calls)):
            return reply
        ledger = self.attempts.runtime.ledger
        calls = tuple(self._convert_call(call) for call in reply.calls)
        hook_reply = ModelReply(model_name, self.attempts.request.purpose, reply.text, calls)
        try:
            filtered_reply = await self._run_hooks(self.after_hooks, hook_reply)
        except Denied as denial:
            decision = self._create_decision("after_model", "denied")
            decision.status = "failed"
            decision.output = middleware.get_denial_reason(denial)
            raise _create_denial_error(await ledger.record_action(decision)) from None

        if tuple(filtered_reply.calls) != calls or not isinstance(filtered_reply.text, str):
            raise ModelMiddlewareError(
                "after_model can change only a reply's text. Refuse or change a call in before_tool."
            )
        if filtered_reply.text == reply.text:
            return reply
        await ledger.record_action(
            replace(self._create_decision("after_model"), output="The reply's text was changed.")
        )
        text = replace_surrogates(filtered_reply.text)
        provider_message = _replace_message_text(reply.provider_message, text) if reply.provider_message else None
        return replace(reply, text=text, provider_message=provider_message)

    async def _run_hooks(self, hooks: list[Hook], value: Any) -> Any:
        """Pass `value` through `hooks`. Each hook can modify it in place, or return a replacement."""
        attempts = self.attempts
        try:
            for hook in hooks:
                hook_result, value = await middleware.call_middleware_hook(
                    attempts.runtime, attempts.task, attempts.request.key, hook, value
                )
                if isinstance(hook_result, str) and isinstance(value, ModelReply):
                    hook_result = replace(value, text=hook_result)
                if not isinstance(hook_result, type(value) | None):
                    raise middleware.build_return_type_error(hook, hook_result, f"None or the {type(value).__name__}")
                value = hook_result or value
        except HookError as error:
            raise ModelMiddlewareError(str(error)) from None
        return value

    def _convert_call(self, call: RequestedCall) -> ToolCall:
        spec = catalog.get_pinned_spec(self.attempts.task, call.tool)
        arguments = call.arguments if isinstance(call.arguments, dict) else {}
        return ToolCall(call.tool, arguments, spec.effect if spec else None)

    def _create_decision(self, hook_name: str, *key_parts: object) -> MiddlewareAction:
        return middleware.create_decision_action(self.attempts.task, self.attempts.request, hook_name, *key_parts)


def _create_denial_error(decision: Action) -> ModelMiddlewareError:
    subject = "reply" if decision.name == "after_model" else "call"
    return ModelMiddlewareError(f"Middleware denied the model's {subject}: {decision.output}")


def _replace_message_text(provider_message: dict[str, Any], text: str) -> dict[str, Any]:
    """Replace the text of a serialized message. Its other parts, such as signed thinking, must stay unchanged."""
    parts = [part for part in provider_message["parts"] if part["part_kind"] != "text"]
    if text:
        text_index = next((index for index, part in enumerate(parts) if part["part_kind"] != "thinking"), len(parts))
        parts.insert(text_index, {"part_kind": "text", "content": text})
    return provider_message | {"parts": parts}


def _list_contents(part: Any) -> list[Any]:
    """Return the texts of a message part, and any files between them."""
    if type(part) not in _ROLES_BY_PART_TYPE:
        return []
    return part.content if isinstance(part.content, list) else [part.content]


def _convert_to_hook_messages(messages: list[ai_messages.ModelMessage]) -> list[ModelMessage]:
    """Return one `ModelMessage` for each text in `messages`."""
    parts = [part for message in messages for part in message.parts]
    return [
        ModelMessage(_ROLES_BY_PART_TYPE[type(part)], content)
        for part in parts
        for content in _list_contents(part)
        if isinstance(content, str)
    ]


def _diff_messages(old_messages: list[ModelMessage], new_messages: list[ModelMessage]) -> dict[str, Any]:
    """Return the stored form of a hook's edits: the `changed` texts by index, and the `added` roles and texts."""
    if not _is_permitted_edit(old_messages, new_messages):
        raise ModelMiddlewareError(
            "before_model can change a message's text, and append a ModelMessage for the system or the user. "
            "It cannot empty, remove or reorder messages."
        )
    changed_texts = {
        str(index): replace_surrogates(new_message.text)
        for index, (old_message, new_message) in enumerate(zip(old_messages, new_messages, strict=False))
        if new_message != old_message
    }
    added_messages = [[message.role, replace_surrogates(message.text)] for message in new_messages[len(old_messages) :]]
    diff = {"changed": changed_texts, "added": added_messages}
    return {name: edits for name, edits in diff.items() if edits}


def _is_permitted_edit(old_messages: list[ModelMessage], new_messages: list[ModelMessage]) -> bool:
    for message in new_messages:
        if not (isinstance(message, ModelMessage) and isinstance(message.text, str) and message.text):
            return False
    old_roles = [message.role for message in old_messages]
    new_roles = [message.role for message in new_messages]
    added_roles = new_roles[len(old_roles) :]
    return new_roles[: len(old_roles)] == old_roles and all(role in ("system", "user") for role in added_roles)


def _apply_diff(
    messages: list[ai_messages.ModelMessage], hook_messages: list[ModelMessage], diff: dict[str, Any]
) -> FilteredRequest:
    """Apply the edits from `_diff_messages` to `messages`, from which `hook_messages` were converted."""
    new_texts = []
    added_bytes = 0
    for index, hook_message in enumerate(hook_messages):
        new_text = diff.get("changed", {}).get(str(index), hook_message.text)
        new_texts.append(new_text)
        added_bytes += max(0, count_bytes(new_text) - count_bytes(hook_message.text))

    remaining_texts = iter(new_texts)
    parts_by_message = [[_replace_texts(part, remaining_texts) for part in message.parts] for message in messages]
    # Some servers accept only one system message, at the start, and no two consecutive user messages.
    for role, text in diff.get("added", ()):
        added_bytes += count_bytes(text) + MESSAGE_OVERHEAD_BYTES
        if role == "system":
            _add_system_text(parts_by_message[0], text)
        else:
            _add_user_text(parts_by_message[-1], text)

    edited_messages = [
        replace(cast(Any, message), parts=parts) for message, parts in zip(messages, parts_by_message, strict=True)
    ]
    return FilteredRequest(edited_messages, added_bytes)


def _replace_texts(part: Any, new_texts: Iterator[str]) -> Any:
    contents = [next(new_texts) if isinstance(content, str) else content for content in _list_contents(part)]
    if not contents:
        return part
    return replace(part, content=contents if isinstance(part.content, list) else contents[0])


def _add_system_text(parts: list[Any], text: str) -> None:
    if isinstance(parts[0], ai_messages.SystemPromptPart):
        parts[0] = _append_text(parts[0], text)
    else:
        parts.insert(0, ai_messages.SystemPromptPart(text))


def _add_user_text(parts: list[Any], text: str) -> None:
    if isinstance(parts[-1], ai_messages.UserPromptPart):
        parts[-1] = _append_text(parts[-1], text)
    else:
        parts.append(ai_messages.UserPromptPart(text))


def _append_text(part: Any, text: str) -> Any:
    content = [*part.content, text] if isinstance(part.content, list) else f"{part.content}\n\n{text}"
    return replace(part, content=content)

"""The tool protocols: parsing tool calls and answers from a model's text, and formatting them for a transcript.

The `detail` of a fault is prompt text, which the model receives as feedback.
"""

import ast
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from perdure.core.payloads.base import ReplyFault
from perdure.core.settings import ToolProtocol
from perdure.core.utils.text import replace_surrogates, sanitize_json, to_text
from perdure.services.providers.json_parsing import (
    THINK_END_TAG,
    THINK_START_TAG,
    parse_arguments,
    parse_first_json,
    parse_json_at,
    strip_code_fence,
)
from perdure.store.exchange import RequestedCall

_CALL_TAG = "<tool_call>"
_REACT_HEADING = re.compile(
    r"^[ \t#*_]*(thought|action input|action|observation|final answer)[ \t*_]*[:\uff1a](?:\*\*|__)?",
    re.IGNORECASE | re.MULTILINE,
)
# The markup of a tool call that the server failed to parse. Only the first form can be parsed here.
_CALL_MARKUP = re.compile(
    r"<tool_call>\s*(?:```\w*\s*)?[\[{]|<tool_call>\s*(?:<function=|[\w-]+\s*<arg_key>)|<function=[\w-]+>"
    r"""|<tool name="[\w-]+" arguments="""
    r"|\[TOOL_CALLS\]|<\|python_tag\|>|<\|tool_calls?(?:_section)?_(?:begin|start)\|>|<\uff5ctool\u2581calls\u2581begin"
)
_ENDS_WITH_CALL = re.compile(r"(?:</tool_call>|[\]}])\Z")
_UNTAGGED_CALL_START = re.compile(r"[\s,]*+(?:([\w-]{1,64})\s*+(?=\{)|(?=[\[{]))")
_TRAILING_CALL = re.compile(r'\{\s*"name":\s*"([\w-]+)",\s*"arguments":[^`]*\}\]?\s*\Z')
_ACTION_LINE = re.compile(r"[\s`*\"']*([\w.-]+?)\.?[`*\"']*(?=[\s(\[{,:]|\Z)(.*)", re.DOTALL)
_CALL_NOT_RUN_DETAIL = "it was written as text, and was not run"


@dataclass
class ParsedReply:
    """A model's reply. If it cannot be used, `fault` is the reason and `detail` describes it to the model."""

    text: str = ""
    calls: list[RequestedCall] = field(default_factory=list)
    fault: ReplyFault | None = None
    detail: str = ""
    output: Any = None  # the validated JSON value, if the call requires a typed reply
    provider_message: dict[str, Any] | None = None  # set if the message must be sent back unchanged


def parse_reply(protocol: ToolProtocol, text: str, may_call_tools: bool, tool_names: Sequence[str] = ()) -> ParsedReply:
    """Parse a reply in the `json` or `text` protocol. If `may_call_tools` is false, any prose is an answer.

    A call to one of `tool_names` is recognised even without its tags.
    """
    if protocol == "text":
        return _parse_react_reply(text, may_call_tools)
    if protocol == "json" and may_call_tools and _CALL_TAG not in text:
        if leading_calls := _parse_leading_calls(text, tool_names):
            return _convert_calls(leading_calls, "")
        # A call after prose may be a quotation, so it is not run. It is not an answer either.
        trailing_call = _TRAILING_CALL.search(text[-4000:])
        if trailing_call and trailing_call[1] in tool_names:
            return ParsedReply(text.strip(), fault="format", detail=_CALL_NOT_RUN_DETAIL)
    return _parse_json_reply(text, may_call_tools)


def parse_native_reply(text: str, tool_names: Sequence[str]) -> ParsedReply:
    """Parse a reply that has no native calls. The server may have left a call to one of `tool_names` in the text."""
    text = text.strip()
    if not tool_names:
        return ParsedReply(text)

    markup = next(
        (match for match in _CALL_MARKUP.finditer(text) if not _ends_inside_code(text[: match.start()])), None
    )
    if not markup:
        reply = _convert_calls(_parse_bare_calls(text, "parameters") or _parse_bare_calls(text), "")
        return reply if reply.calls and all(call.tool in tool_names for call in reply.calls) else ParsedReply(text)

    preamble = text[: markup.start()].strip()
    call_text = text[markup.start() :]
    is_json_markup = call_text.startswith(_CALL_TAG) and "<function=" not in markup[0]
    # A call in the middle of a text may be a quotation, so it is not run.
    if is_json_markup and _ENDS_WITH_CALL.search(call_text.rstrip("` \n")):
        reply = _parse_json_reply(call_text, may_call_tools=True)
        if reply.calls:
            return ParsedReply(preamble, reply.calls)
    return ParsedReply(preamble, fault="format", detail=_CALL_NOT_RUN_DETAIL)


def split_reasoning(text: str) -> tuple[str, str]:
    """Split a reply at `</think>` into its reasoning and its remaining text, unless the tag is only quoted.

    The opening tag can be missing, because some chat templates put it in the prompt.
    """
    reasoning, end_tag, remainder = text.partition(THINK_END_TAG)
    if not end_tag:
        return "", text

    line_prefix = reasoning.rpartition("\n")[2]
    line_suffix = remainder.partition("\n")[0]
    is_quoted = line_suffix.strip() and any(line_prefix.count(quote) % 2 and quote in line_suffix for quote in '"`')
    is_in_sentence = line_prefix.endswith((" ", "(", "'")) and re.match(r" [a-z]|[.,;:)']", line_suffix)
    is_in_code_block = reasoning.count("```") % 2 and remainder.count("```") % 2
    if is_quoted or is_in_sentence or is_in_code_block:
        return "", text
    return reasoning.strip().removeprefix(THINK_START_TAG).strip(), remainder.lstrip()


def parse_partial_reply(protocol: ToolProtocol, text: str) -> str:
    """Return the part of a streaming reply that users may see, and that further text is unlikely to change."""
    _, text = split_reasoning(text)
    if protocol == "text":
        heading = next((match for match in _REACT_HEADING.finditer(text) if match[1].lower() != "thought"), None)
        text = text[heading.end() :].lstrip("*_") if heading and heading[1].lower() == "final answer" else ""
    else:
        text = text.partition(_CALL_TAG)[0]
        tag_prefixes = (_CALL_TAG[:length] for length in range(1, len(_CALL_TAG)))
        text = text.removesuffix(next((prefix for prefix in tag_prefixes if text.endswith(prefix)), ""))
    if protocol == "json" and text.lstrip().startswith(("[", "{", "`")):  # it may be a call without its tags
        text = ""
    return replace_surrogates(text).rstrip("\ufffd").strip()  # the last character may be incomplete


def format_reply(protocol: ToolProtocol, text: str, calls: list[RequestedCall], *, has_fault: bool) -> str:
    """Format an earlier reply in the syntax that the model should use."""
    if protocol == "text" and calls:
        lines = [f"Action: {call.tool}\nAction Input: {to_text(call.arguments)}" for call in calls]
        return "\n".join([f"Thought: {text}", *lines] if text else lines)
    if calls:
        calls_json = to_text([{"name": call.tool, "arguments": call.arguments} for call in calls])
        return f"{text}\n<tool_call>{calls_json}</tool_call>".lstrip()
    return f"Final Answer: {text}" if protocol == "text" and text and not has_fault else text


def _parse_json_reply(text: str, may_call_tools: bool) -> ParsedReply:
    preamble, call_tag, call_text = text.partition(_CALL_TAG)
    if call_tag:
        try:
            raw_calls = _parse_tagged_calls(call_text)
        except ValueError as error:
            return ParsedReply(text.strip(), fault="format", detail=str(error))
    else:
        preamble = ""
        raw_calls = _parse_bare_calls(text) if may_call_tools else []
        if not raw_calls:
            return ParsedReply(text.strip())

    reply = _convert_calls(raw_calls, preamble)
    return ParsedReply(text.strip(), fault="format", detail=reply.detail) if reply.fault == "format" else reply


def _convert_calls(raw_calls: list[Any], preamble: str) -> ParsedReply:
    """Convert JSON values to tool calls. An empty list means that the model declined to call any tool."""
    if not raw_calls:
        return ParsedReply(fault="declined")
    calls = []
    for raw_call in raw_calls:
        fields = raw_call.get("function", raw_call) if isinstance(raw_call, dict) else raw_call
        if not (isinstance(fields, dict) and isinstance(fields.get("name"), str)):
            return ParsedReply(fault="format", detail='each call needs a "name"')
        arguments = parse_arguments(fields.get("arguments", fields.get("parameters")))
        calls.append(RequestedCall(id="", tool=fields["name"], arguments=arguments))
    return ParsedReply(preamble.strip(), calls)


def _ends_inside_code(text: str) -> bool:
    """Return whether `text` ends inside a code span, or inside a code fence that has prose before it."""
    if text.count("```") % 2:
        return bool(text.rpartition("```")[0].strip())
    return bool(text.rpartition("\n")[2].replace("```", "").count("`") % 2)


def _ensure_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parse_tagged_calls(text: str) -> list[Any]:
    """Parse the calls in the text after the first `<tool_call>` tag.

    The search for the next tag starts after the end of each JSON value, because an argument may contain the tag.
    """
    raw_calls: list[Any] = []
    while True:
        value, end = parse_first_json(text)
        raw_calls += _ensure_list(value)
        _, call_tag, text = text[end:].partition(_CALL_TAG)
        if not call_tag:
            return raw_calls


def _parse_bare_calls(text: str, arguments_key: str = "arguments") -> list[Any]:
    """Parse a reply that consists only of untagged JSON calls, whose arguments are in `arguments_key`."""
    try:
        raw_calls = _ensure_list(json.loads(strip_code_fence(text), parse_constant=str))
    except ValueError, RecursionError:
        return []
    has_call_shape = all(
        isinstance(raw_call, dict) and raw_call.keys() == {"name", arguments_key} for raw_call in raw_calls
    )
    try:
        return _ensure_list(sanitize_json(raw_calls)) if has_call_shape else []
    except ValueError:
        return []


def _parse_leading_calls(text: str, tool_names: Sequence[str]) -> list[Any]:
    """Parse the untagged calls at the start of a reply: `{"name": …, "arguments": …}`, or a tool name and an object.

    The text after them is dropped, because it is the model's invention of their results.
    """

    def is_valid_call(value: Any) -> bool:
        return isinstance(value, dict) and value.keys() == {"name", "arguments"} and value["name"] in tool_names

    raw_calls: list[Any] = []
    position = 0
    while call_start := _UNTAGGED_CALL_START.match(text, position):
        try:
            value, position = parse_json_at(text, call_start.end())
        except ValueError:
            break
        tool_name = call_start[1]
        new_calls = [{"name": tool_name, "arguments": value}] if tool_name else _ensure_list(value)
        if not all(map(is_valid_call, new_calls)):
            break
        raw_calls += new_calls
    return raw_calls


def _parse_react_reply(text: str, may_call_tools: bool) -> ParsedReply:
    headings = list(_REACT_HEADING.finditer(text))
    thoughts = [text[: headings[0].start()].strip()] if headings else []
    calls: list[RequestedCall] = []
    for heading, next_heading in zip(headings, [*headings[1:], None], strict=False):
        body = text[heading.end() : next_heading.start() if next_heading else None].strip()
        match heading[1].lower():
            case "thought":
                thoughts.append(body)
            case "action":
                call = _parse_action(body)
                if call.tool.lower() not in ("", "none", "n/a"):
                    calls.append(call)
            case "action input" if calls:
                calls[-1].arguments = _parse_leading_arguments(body)
            case "observation" | "final answer" if calls:
                break  # The model has invented a result.
            case "final answer":
                return ParsedReply(text[heading.end() :].strip())
    if calls:
        return ParsedReply(" ".join(filter(None, thoughts)), calls)
    if may_call_tools and text.strip():
        return ParsedReply(text.strip(), fault="format", detail='it has neither "Action:" nor "Final Answer:"')
    return ParsedReply(text.strip())


def _parse_action(body: str) -> RequestedCall:
    """Parse what follows "Action:". It should be a tool's name, but models often add the tool's input too."""
    fields = _parse_leading_arguments(body) if body.lstrip("`json \n").startswith("{") else None
    if isinstance(fields, dict):
        name = fields.get("name", fields.get("action"))
        if isinstance(name, str):
            return RequestedCall(
                id="", tool=name, arguments=parse_arguments(fields.get("arguments", fields.get("action_input")))
            )
    if match := _ACTION_LINE.match(body):
        name = match[1]
        input_text = match[2].strip()
        keyword_arguments = _parse_keyword_arguments(input_text.partition("\n")[0].rstrip("`*. "))
        if keyword_arguments is not None:
            return RequestedCall(id="", tool=name, arguments=keyword_arguments)
        if re.match(r"[^{\n]*\s*(```\w*\s*)?\{", input_text):
            return RequestedCall(
                id="", tool=name, arguments=_parse_leading_arguments(input_text[input_text.index("{") :])
            )
        if match[2].startswith(("(", "[")):
            return RequestedCall(id="", tool=name, arguments=replace_surrogates(input_text))
    return RequestedCall(id="", tool=body.partition("\n")[0].strip(" `*\"'.\r"))


def _parse_keyword_arguments(text: str) -> dict[str, Any] | None:
    """Parse arguments in Python syntax, such as `(city="Oslo")`. Return None for any other text."""
    if not text.startswith("("):
        return None
    try:
        call = ast.parse(f"tool{text}", mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
            return None
        arguments: dict[str, Any] = sanitize_json(
            {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        )
    except SyntaxError, ValueError, TypeError, RecursionError, MemoryError:
        return None
    return arguments


def _parse_leading_arguments(body: str) -> dict[str, Any] | str:
    try:
        return parse_arguments(parse_first_json(body)[0])
    except ValueError:
        return parse_arguments(body)

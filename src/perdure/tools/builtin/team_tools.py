"""Tools with which members talk to each other.

They count as reads, since they change nothing outside the ledger. Their keys make a second attempt harmless.
"""

from typing import Annotated, Any

from pydantic import Field, JsonValue

from perdure.app.tool import tool
from perdure.core.errors import ToolError
from perdure.core.hooks.context import ToolContext
from perdure.core.payloads.steps import Step
from perdure.core.utils.text import compute_digest, format_nearest_names
from perdure.runtime import team_messages
from perdure.store.actions import NoteAction
from perdure.tools.builtin.base import BuiltinToolDeps, mark_builtin

Name = Annotated[str, Field(min_length=1, max_length=100)]
Text = Annotated[str, Field(min_length=1, max_length=20_000)]


@tool(effect="read")
@mark_builtin
async def send_message(ctx: ToolContext, to: Name, text: Text) -> str:
    """Send a message to a colleague. Use it when you have found something that they need.

    Args:
        to: The colleague's name.
        text: The message.
    """
    if to not in (peer_topics := await _list_peer_topics(ctx.deps)):
        raise ToolError(f"You have no colleague {to!r}. Your colleagues: {format_nearest_names(to, peer_topics)}.")
    await _deliver_message(ctx, to, text)
    return f"Sent. {to} will read it at its next step."


@tool(effect="read")
@mark_builtin
async def publish(ctx: ToolContext, topic: Name, text: Text) -> str:
    """Send a message to all colleagues who follow a topic. Use it for news that several of them need.

    Args:
        topic: The topic's name.
        text: The message.
    """
    peer_topics = await _list_peer_topics(ctx.deps)
    if not (followers := [name for name, topics in peer_topics.items() if topic in topics]):
        known_topics = {name for topics in peer_topics.values() for name in topics}
        raise ToolError(f"Nobody follows {topic!r}. The topics: {format_nearest_names(topic, known_topics)}.")
    for name in followers:
        await _deliver_message(ctx, name, text, topic)
    return f"Sent to {', '.join(followers)}."


@tool(effect="read")
@mark_builtin
async def write_shared(ctx: ToolContext, name: Name, value: JsonValue) -> str:
    """Set a value that your whole team can read. Use it for what others should build on.

    Args:
        name: What to call it. An earlier value of that name is replaced.
        value: The value.
    """
    note = _create_note(ctx, "shared", value)
    note.input = {"name": name}
    note.inbox = _get_shared_inbox_key(ctx.deps)
    await ctx.deps.runtime.ledger.record_action(note)
    return "Written."


@tool(effect="read")
@mark_builtin
async def read_shared(ctx: ToolContext) -> dict[str, Any]:
    """Read the values that your team has shared. Use it before you look up what a colleague may have."""
    notes = await ctx.deps.runtime.ledger.list_inbox_messages(_get_shared_inbox_key(ctx.deps))
    return {note.input["name"]: note.output for note in notes}


def _get_shared_inbox_key(deps: BuiltinToolDeps) -> str:
    """The inbox that holds a team's shared values."""
    return compute_digest(deps.task.record.parent or deps.task.record.key)


async def _list_peer_topics(deps: BuiltinToolDeps) -> dict[str, list[str]]:
    """Return the topics that each other member of the team follows, by the member's name."""
    task = deps.task
    names = (await deps.runtime.get_task(task.record.parent)).member_descriptions if task.record.parent else ()
    return {name: task.definition.agents[name].topics for name in names if name != task.record.agent}


def _create_note(ctx: ToolContext, name: str, output: Any, to: str = "") -> NoteAction:
    deps: BuiltinToolDeps = ctx.deps
    step = Step(task=deps.task.record.key, key=compute_digest(ctx.idempotency_key, name, to), path="")
    return deps.task.create_action(NoteAction, step, name=name, output=output, parent=ctx.idempotency_key)


async def _deliver_message(ctx: ToolContext, to: str, text: str, topic: str | None = None) -> None:
    task = ctx.deps.task
    await ctx.deps.runtime.ledger.record_action(
        _create_note(ctx, "notice", text, to).to_message(
            task.record.agent, to, team_messages.get_inbox_key(task, to), topic
        )
    )

"""`perdure show`: a task with its members, or a conversation."""

import re
import sys
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Any

from perdure.cli import event_loop, output_files
from perdure.cli.options import AsJson, Flag
from perdure.cli.render import json_output
from perdure.cli.render.conversation import print_turns, serialize_conversation
from perdure.cli.render.terminal import print_json, print_line
from perdure.client.views import formatting, task_page, task_tree
from perdure.client.views.task_tree import TaskTree
from perdure.core.errors import PerdureError
from perdure.core.masking.previews import build_redacted_preview, redact_secrets
from perdure.core.payloads.contract import UndoReport
from perdure.core.settings import Settings
from perdure.core.utils.clock import format_local_time
from perdure.memory.conversations.lookup import resolve_conversation
from perdure.store.conversations import Conversation
from perdure.store.database import Database
from perdure.store.feedback import get_current_feedback
from perdure.store.tasks import TaskRecord

_FULL_WIDTH = 20_000_000


def show_task(
    id: str,
    file: Path | None = None,
    /,
    *,
    full: Flag = False,
    json: AsJson = False,
    html: Flag = False,
    conversation: Flag = False,
    save: Path | None = None,
) -> None:
    """Show every step of a task, or every turn of a conversation.

    Args:
        id: The id of a task, or of a conversation.
        conversation: Show the whole conversation that this task is a turn of.
        file: Where to write the page of --html; by default standard output, or at a terminal ID.html.
        html: Write one self-contained page, with a timeline.
        save: A directory in which to save the files that the task made.
        full: Do not shorten thoughts, arguments and results.
    """
    event_loop.run_command(print_task_or_conversation(id, full, json, html, file, conversation, save))


async def print_task_or_conversation(
    task_id: str,
    full: bool,
    json: bool,
    html: bool,
    file: Path | None,
    conversation: bool = False,
    save: Path | None = None,
) -> None:
    """Print the task or conversation `task_id` as text, JSON or HTML. The options are those of `show`."""
    if (json and html) or (file and not html):
        raise PerdureError("Give --json, or --html with or without a file, or neither.")
    settings = Settings.load()
    async with Database.open_existing(settings) as database:
        if resolved_conversation := await resolve_conversation(database, task_id, follow_task=conversation):
            if html or save:
                raise PerdureError(
                    "--html and --save are for one task. Give the id of one of this conversation's turns."
                )
            return _print_conversation(
                resolved_conversation,
                await task_tree.load_turn_views(settings, database, await resolved_conversation.list_turns()),
                full,
                json,
            )
        tree = await TaskTree.load(settings, database, task_id)
        other_turns = await task_tree.load_turn_views(settings, database, tree.other_open_turns)
        images = await task_page.load_images(database, tree) if html else {}
    if json:
        print_json(_serialize_tree(tree))
    elif html:
        _write_page(tree, file, task_page.render_task_page(tree, _FULL_WIDTH if full else 5000, images))
    else:
        _print_tree(tree, _FULL_WIDTH if full else 200)
        if open_turns := [turn_view for turn_view in other_turns if turn_view.turn.state]:
            print_line(("Other open turns of its conversation:", "bold"))
            print_turns(open_turns, 200)
    if save:
        await output_files.save_files(settings, task_id, tree.output_files, save, stderr=json or html)
    return None


def _print_conversation(conversation: Conversation, turns: list[task_tree.TurnView], full: bool, json: bool) -> None:
    if json:
        return print_json(serialize_conversation(conversation, turns))
    id_details = [
        f"{name} {value}" for name in ("agent", "user", "tenant") if (value := getattr(conversation.id, name))
    ]
    print_line(
        (f"Conversation {conversation.id.name}", "bold"),
        f"  {', '.join([*id_details, formatting.format_count(len(turns), 'turn')])}",
    )
    return print_turns(turns, _FULL_WIDTH if full else 1000)


def _serialize_tree(tree: TaskTree) -> dict[str, Any]:
    task = tree.task
    tasks = tree.tasks
    members = [
        {"task_id": member.id, "parent": tasks[member.parent].id, "agent": member.agent, "status": member.status}
        for member in reversed(tasks.values())
        if member.parent in tasks
    ]
    outcome_fields = {name: getattr(task, name) for name in ("answer", "output", "handoff", "undo")}
    return {
        **json_output.serialize_task(
            task, tree.get_usage(task), tree.status, list(map(asdict, get_current_feedback(tree.steps)))
        ),
        **redact_secrets({**outcome_fields, "pending": list(map(asdict, tree.waits)), "plan": tree.get_plan(task)}),
        **redact_secrets({"attached": task.attached or [], "files": list(map(asdict, tree.output_files))}),
        "answered_by": task.answered_by or task.agent,
        "fork_of": tree.origin and tree.origin.id,
        "members": members,
        "actions": [{"task_id": tasks[step.task].id, **json_output.serialize_action(step)} for step in tree.steps],
    }


def _write_page(tree: TaskTree, file: Path | None, page: str) -> None:
    content = page.encode(errors="backslashreplace")
    if not file and not sys.stdout.isatty():
        sys.stdout.buffer.write(content)
        return
    file = file or Path(re.sub(r"[^\w-]+", "-", tree.task.id).strip("-")[:60] + ".html")
    try:
        file.write_bytes(content)
    except OSError as error:
        raise PerdureError(f"Cannot write {file}: {error.strerror}. Name another file.") from None
    print_line(f"Wrote {file}")


def _print_steps(tree: TaskTree, task: TaskRecord, width: int, indent: str = "") -> None:
    """Print the steps and the plan of `task`, with each member's steps nested under its delegation."""
    path_width = max((len(formatting.format_path(step)) for step, _ in tree.iter_steps(task)), default=0)
    for step, member in tree.iter_steps(task):
        print_line(indent, *formatting.format_action(step, width, path_width))
        if step.traceback and width == _FULL_WIDTH:
            print_line((textwrap.indent(redact_secrets(step.traceback).rstrip(), f"{indent}         "), "dim"))
        if member:
            usage_text = formatting.format_usage(tree.get_usage(member))
            print_line(
                f"{indent}       ┌ ",
                (member.agent, "bold"),
                f"  {member.id}  ",
                formatting.format_status(member.status),
                (f"  [{usage_text}, {formatting.format_elapsed_time(member)}]", "dim"),
            )
            _print_steps(tree, member, width, f"{indent}       │")
    for index, plan_step in enumerate(tree.get_plan(task)):
        print_line(
            indent,
            ("       " if index else "Plan:  ", "bold"),
            f"{plan_step['id']}. {build_redacted_preview(plan_step['task'], width)}  ",
            formatting.format_status(plan_step["status"]),
        )


def _print_header(tree: TaskTree, width: int) -> None:
    task = tree.task
    details = [
        f"{name} {value}" for name in ("user", "tenant", "conversation", "priority") if (value := getattr(task, name))
    ]
    if task.labels:
        details.append(formatting.format_labels(task.labels))
    details.append(f"started {format_local_time(task.started_at)}")
    if tree.origin:
        details.append(f"a fork of {tree.origin.id}")
    print_line((task.id, "bold"), f"  agent {task.agent}, {', '.join(details)}")
    goal = redact_secrets(task.goal) if width == _FULL_WIDTH else build_redacted_preview(task.goal, 1000)
    print_line(("Goal: ", "bold"), goal)
    for file_info in task.attached_files:
        print_line(("Attached: ", "bold"), formatting.format_file(file_info))


def _print_tree(tree: TaskTree, width: int) -> None:
    task = tree.task
    _print_header(tree, width)
    _print_steps(tree, task, width)
    if task.answer:
        print_line(
            (f"Answer from {task.answered_by}: " if task.answered_by else "Answer: ", "bold"),
            redact_secrets(task.answer),
        )
    for file_info in tree.output_files:
        print_line(("File: ", "bold"), formatting.format_file(file_info))
    for line in formatting.format_undo_report(UndoReport(**task.undo)) if task.undo else ():
        print_line(*line)
    usage_text = formatting.format_usage(tree.get_usage(task))
    totals = f": {usage_text}, {formatting.format_elapsed_time(task)}. {redact_secrets(task.reason or '')}"
    print_line(formatting.format_status(tree.status, capitalize=True), totals.rstrip())
    for wait in tree.unmasked_waits if tree.waits else ():
        for line in formatting.format_masked_request(task.root_id, wait, tree.masker):
            print_line(*line)

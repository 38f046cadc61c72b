"""Turning the answer of a task that has ended into what its user gets."""

import json
from contextlib import suppress
from typing import Any

import pydantic

from perdure.core.payloads.names import RELEASED, WITHHELD
from perdure.core.payloads.steps import Step
from perdure.core.payloads.task import FinishTaskRequest, FinishTaskResult
from perdure.core.utils.text import compute_digest
from perdure.memory.knowledge import retrieval
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.store.actions import NoteAction


async def load_answer(runtime: Runtime, task: RunningTask, request: FinishTaskRequest) -> tuple[FinishTaskResult, str]:
    """Return the answer for the user, which is empty if it is withheld, and the draft for operators."""
    outcome = request.outcome
    if outcome.answer is None:
        return FinishTaskResult(), ""
    text, output = await runtime.transcripts.get_answer(outcome.answer)
    if request.withheld:
        return FinishTaskResult(), text

    is_completed = outcome.status == "completed"
    if task.spec.knowledge and output is None and is_completed and not outcome.is_transferred:
        text = await retrieval.append_sources(runtime, task, text)
    if not is_completed and not _keeps_unfinished_output(task):
        output = None
    elif outcome.is_transferred and task.spec.output and task.transfers is None:
        output = _convert_to_own_type(runtime, task, output)
    return FinishTaskResult(text=text, output=output), text


async def record_release(runtime: Runtime, task: RunningTask, request: FinishTaskRequest, draft: str) -> None:
    """Record that an answer was withheld, or that it passed its checks. Watchers send the latter as a `text` event."""
    if not draft or not (request.withheld or request.buffered):
        return
    name = WITHHELD if request.withheld else RELEASED
    step = Step(task=task.record.key, key=compute_digest(task.record.key, name, draft), path="end")
    await runtime.ledger.record_action(task.create_action(NoteAction, step, name=name, output=draft))


def _keeps_unfinished_output(task: RunningTask) -> bool:
    """An agent with checks has an `output` only if it completed, so a caller can use that as the sign of success."""
    settings = task.spec.task_settings
    has_checks = settings.has_check_functions or settings.judges or settings.strategy in ("reflexion", "auto")
    return task.spec.output is not None and not has_checks


def _convert_to_own_type(runtime: Runtime, task: RunningTask, output: Any) -> Any:
    """Apply the defaults of the task's output type to another agent's output, and drop that agent's own fields."""
    output_type = runtime.get_output_adapter(task)
    with suppress(pydantic.ValidationError):  # the output passed, and a deployment has changed the type since
        return output_type.dump_python(output_type.validate_json(json.dumps(output)), mode="json", by_alias=True)
    return output

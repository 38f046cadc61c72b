"""Compensation: undoing a task's side effects, newest first."""

from perdure.core.payloads.base import TaskRef
from perdure.core.payloads.contract import UndoReport
from perdure.core.payloads.names import SHORT_ID_CHARS
from perdure.core.payloads.operations import LIST_SIDE_EFFECTS
from perdure.core.payloads.steps import CallOutcome, ToolCallRequest, ToolCallSummary
from perdure.core.payloads.task import SideEffect
from perdure.workflows.engine.engine import Engine
from perdure.workflows.engine.scheduling import schedule


async def undo(ctx: Engine) -> UndoReport:
    """Undo the task's side effects. If one undo fails, the others still run.

    Each undo is recorded as an action, so a second pass repeats none.
    """
    side_effects = await schedule(LIST_SIDE_EFFECTS, TaskRef(task=ctx.task.key), "List what to undo", local=True)
    report = UndoReport(remaining=side_effects.remaining)
    for write in side_effects.writes:
        if write.status != "succeeded":
            report.unknown.append(write.text)
        elif not write.undoable:
            report.irreversible.append(write.text)
        else:
            outcome = await undo_write(ctx, write)
            if outcome.status == "succeeded":
                report.undone.append(write.text)
            elif outcome.status == "unknown":
                report.unknown.append(f"Undo {write.text}")
            else:
                report.failed.append(f"{write.text}: {outcome.text}")
    return report


async def undo_write(ctx: Engine, write: SideEffect) -> CallOutcome:
    """Run the undo function of one write, and return its outcome."""
    step = ctx.build_step(f"undo.{write.key[:SHORT_ID_CHARS]}", write.key, write.failed_undos)
    step |= {"key": write.undo_key or step["key"], "first_run_suffix": ""}
    call = ToolCallSummary(text=f"Undo {write.text}", digest=write.key, is_write=True, task_queue=write.task_queue)
    return await ctx.calls.run(ToolCallRequest(**step, source=write.key, operation="undo"), call)

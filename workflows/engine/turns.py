"""The workflow's side of a conversation's turn queue. `memory/conversations/queue.py` has the database's side.

The task sleeps while it is queued, and lets the next turn run while it waits for human input, results or timers.
"""

from temporalio import workflow

from perdure.core.payloads.base import TaskRef
from perdure.core.payloads.names import WAKE_SIGNAL
from perdure.core.payloads.operations import PAUSE_TURN, TAKE_TURN
from perdure.core.payloads.steps import PauseTurnRequest
from perdure.core.payloads.task import TaskOutcome
from perdure.workflows.engine.context import TaskContext
from perdure.workflows.engine.delegation import Delegation
from perdure.workflows.engine.human_input import HumanInputManager
from perdure.workflows.engine.scheduling import schedule, signal


class TurnTaking:
    """Acquires the conversation for a turn, and releases it while the task is idle."""

    def __init__(self, ctx: TaskContext, human_input: HumanInputManager, team: Delegation) -> None:
        self._ctx = ctx
        self._human_input = human_input
        self._team = team
        self._queue = ctx.queue

    async def begin(self) -> TaskOutcome | None:
        """Wait for the turns before this one. Returns the outcome of the turn that it joined, if it joined one."""
        ctx = self._ctx
        if not ctx.task.settings.takes_turns or ctx.task.link or ctx.task.took_turn:
            return None
        start = await ctx.run(TAKE_TURN, TaskRef(task=ctx.task.key), "Take the conversation's turn", local=True)
        ctx.task.took_turn = True
        ctx.task.settings.transfer_path = start.transfer_path
        return start.shared_outcome

    def wake(self) -> None:
        """Retry the queued steps of this task and of its members."""
        self._queue.wake_count += 1
        self._team.signal_members(WAKE_SIGNAL, None)

    @property
    def idle(self) -> bool:
        """Whether the task is waiting, with no step running in it or in its members."""
        members = self._team.working_members
        is_waiting = bool(members or self._human_input.waiting or self._queue.sleeping)
        return not self._queue.working and members <= self._queue.idle_members and is_waiting

    async def report_idle_periods(self) -> None:
        """Report each time that this task only waits. Runs until cancelled.

        A member reports to its coordinator. The root task gives up the conversation, and its next step queues again.
        Outside a conversation only sleep is reported, for `status`, since the root hears of other waits anyway.
        """
        ctx = self._ctx
        info = workflow.info()
        reported = -1

        def has_unreported_idle() -> bool:
            return (
                self.idle
                and self._queue.changes != reported
                and (ctx.task.settings.takes_turns or not self._human_input.waiting)
            )

        while True:
            await workflow.wait_condition(has_unreported_idle)
            reported = self._queue.changes
            if ctx.task.link and info.parent:
                await signal(info.parent.workflow_id, "perdure.idle", {"member": info.workflow_id, "idle": True})
                await workflow.wait_condition(lambda: not self.idle)
                await signal(info.parent.workflow_id, "perdure.idle", {"member": info.workflow_id, "idle": False})
            else:
                pause = PauseTurnRequest(task=ctx.task.key, pending_ids=list(self._human_input.waiting))
                await schedule(PAUSE_TURN, pause, "Let the next turn work", local=True)
                # A member's news that it works again can come late. The pause may then have taken its step out of the
                # queue, and nobody else would wake that step.
                await workflow.wait_condition(lambda: not self.idle or self._queue.changes != reported)  # noqa: B023
                if not self.idle:
                    self.wake()

"""Delegation. A member runs as a child workflow with a slice of the budget, and returns the part it does not spend."""

import asyncio
from dataclasses import asdict, dataclass, field
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ChildWorkflowError

from perdure.core.errors import AgentDisabledError
from perdure.core.payloads.contract import Budget, Pending, Response, Usage
from perdure.core.payloads.names import ID_CHARS
from perdure.core.payloads.operations import COLLECT_MEMBER_REPORT, RECORD_NOTE
from perdure.core.payloads.steps import NoteRequest, PromptMessage
from perdure.core.payloads.structured_outputs import CoordinatorAnswer
from perdure.core.payloads.task import (
    CollectReportRequest,
    MemberReport,
    MemberSettings,
    TransferHistory,
    describe_exhausted_limit,
)
from perdure.core.utils.text import compute_digest, format_nearest_names, format_ui_label
from perdure.workflows import versioning
from perdure.workflows.engine.budget import BudgetExhaustedError
from perdure.workflows.engine.context import TaskContext
from perdure.workflows.engine.human_input import HumanInputManager
from perdure.workflows.engine.member_budgets import REPLY_SIGNAL, BudgetExtensions, BudgetSlices, Slice
from perdure.workflows.engine.model_calls import ModelCalls
from perdure.workflows.engine.scheduling import (
    get_root_cause,
    run_shielded,
    schedule,
    signal,
    start_child,
    stop,
)
from perdure.workflows.engine.state import LimitKind, TaskState, TeamLink, TranscriptState

DEFAULT_MAX_DEPTH = 5


@dataclass(frozen=True)
class Handoff:
    """The data of a transfer. `strategy` is the initial state of the receiving agent's strategy."""

    transfers: TransferHistory
    strategy: dict[str, Any]


@dataclass
class _Child:
    """A member that is working for this task."""

    name: str
    transcript: TranscriptState
    slice: Slice
    budget_request: LimitKind | None = None
    questions: list[dict[str, str]] = field(default_factory=list)
    started: bool = False
    # The names and arguments of the signals that came for it while it was being started.
    early_signals: list[tuple[str, Any]] = field(default_factory=list)


class Delegation:
    """Starts members as child workflows, and serves their questions and budget requests."""

    def __init__(
        self, ctx: TaskContext, model: ModelCalls, human_input: HumanInputManager, extensions: BudgetExtensions
    ) -> None:
        self._ctx = ctx
        self._model = model
        self._human_input = human_input
        self._children: dict[str, _Child] = {}
        self._slices = BudgetSlices(ctx, extensions)

    async def delegate(
        self,
        transcript: TranscriptState,
        name: str,
        prompt_message: PromptMessage,
        *,
        about: str = "",
        seconds: float | None = None,
        priority: int = 5,
        handoff: Handoff | None = None,
        as_tool: bool = False,
    ) -> MemberReport:
        """Run the member `name` as a child workflow, and return its report whatever its status.

        Args:
            transcript: Allocates the step's path. No other work may use it until this returns.
            name: A member or, with `handoff` or `as_tool`, an agent that this one transfers to or calls.
            prompt_message: The member's assignment.
            about: The label of the delegation in the Web UI.
            seconds: The member's timeout.
            priority: From 1 (lowest) to 10.
            handoff: Makes the delegation a transfer.
            as_tool: Whether the agent is called as a tool.
        """
        ctx = self._ctx
        link = self._ctx.task.link
        key = compute_digest(ctx.task.key, transcript.allocate_path(), name, prompt_message.to_payload())
        depth = min(link.depth if link else DEFAULT_MAX_DEPTH * 1000, ctx.options.get("depth", DEFAULT_MAX_DEPTH))
        if not (member := (ctx.task.settings.callees if handoff or as_tool else ctx.task.settings.members).get(name)):
            member_names = format_nearest_names(name, ctx.task.settings.members)
            reason = f"There is no member {name!r}. The members are: {member_names}."
            return await self._collect_report(key, name, "unavailable", reason)
        if handoff:  # transfers have a bound of their own
            depth += 1
        if depth == 0:
            return await self._collect_report(key, name, "unavailable", "Delegation has reached its greatest depth.")
        first_attempt_usage = Usage()
        for alone in (False, True):
            share = await self._slices.wait_for_share(member, alone=alone)
            if exhausted_limits := [limit for limit, remaining in vars(share).items() if remaining == 0]:
                return await self._collect_report(
                    key, name, "exhausted", describe_exhausted_limit(exhausted_limits[0]), exhausted_limits[0]
                )
            timeouts = [timeout for timeout in (seconds, ctx.available_seconds) if timeout is not None]
            budget = Budget(share.steps, share.tokens, share.cost_usd, min(timeouts, default=None))
            assignment = NoteRequest(
                **ctx.build_step(f"{transcript.path}{transcript.count}", key),
                name="assignment",
                prompt_message=prompt_message,
                recipient=name,
                inbox=key,
            )
            root_id = link.root_id if link else workflow.info().workflow_id
            task = TaskState(key=key, rerun=ctx.task.rerun or alone, is_retry=transcript.is_retry or ctx.task.is_retry)
            task.link = TeamLink(
                parent=ctx.task.key, root_id=root_id, assignment=assignment.key, depth=depth - 1, budget=budget
            )
            task.user_message_count = ctx.task.user_message_count
            task.link.entities = ctx.task.entities or None
            task.link.withheld = ctx.withholds_text
            if handoff:
                task.link.transfers = handoff.transfers
                task.strategy = handoff.strategy
            task.link.extendable = self._slices.list_extendable_limits(member, budget)
            was_partial = share != self._slices.get_largest_share(member)
            with self._slices.reserve(member, budget) as member_slice:
                await ctx.run(RECORD_NOTE, assignment, ctx.format_summary(f"Assign to {name}", about), local=True)
                report = await self._run_member(
                    _Child(name, transcript, member_slice), member, task, about or name, priority
                )
            # A second try finds the first one's failed calls in the ledger, and reports their usage again.
            if alone and versioning.counts_retried_member_usage_once():
                ctx.budget.refund(first_attempt_usage)
            first_attempt_usage = report.usage
            # If the slice was too small for even one model call, try once more, alone and with all that is left.
            if not (was_partial and report.status == "exhausted" and not report.usage.steps):
                break
        ctx.latest = f"{name} → {report.text or report.reason}"
        if report.text and report.status != "failed":
            ctx.task.latest_text_key = report.key
        return report

    async def ask_coordinator(self, path: str, pending: Pending) -> Response:
        """Send this member's question to its coordinator, and wait for the response."""
        ctx = self._ctx
        parent = workflow.info().parent
        if not ctx.task.link or not parent:
            return Response(pending.id, "reject", "This agent is not working for a coordinator.", by="nobody")
        step = ctx.build_step(path, "question", pending.id)
        question = NoteRequest(
            **step, name="question", value=pending.text, recipient="coordinator", inbox=ctx.task.link.parent
        )
        await ctx.run(RECORD_NOTE, question, ctx.format_summary("Ask the coordinator", pending.text), local=True)
        question_fields = {"member": workflow.info().workflow_id, "id": pending.id, "key": question.key}
        await signal(
            parent.workflow_id, "perdure.question", {**question_fields, "assignment": ctx.task.link.assignment}
        )
        await workflow.wait_condition(lambda: pending.id in self._human_input.decided)
        return self._human_input.decided[pending.id]

    def receive_question(self, question: dict[str, str]) -> None:
        """Queue a running member's question."""
        if child := self._children.get(question["member"]):
            child.questions.append(question)

    def receive_budget_request(self, member_id: str, kind: LimitKind) -> None:
        """Store a running member's request to raise the limit `kind`."""
        if child := self._children.get(member_id):
            child.budget_request = kind

    @property
    def working_members(self) -> set[str]:
        """The workflow ids of the members that are working."""
        return set(self._children)

    def signal_members(self, name: str, argument: Any) -> None:
        """Signal every running member. A member that is still starting gets the signal once it has started."""
        for child_id, child in self._children.items():
            if child.started:
                self._ctx.send_signal(child_id, name, argument)
            else:
                child.early_signals.append((name, argument))

    async def _run_member(
        self, child: _Child, member: MemberSettings, task: TaskState, about: str, priority: int
    ) -> MemberReport:
        ctx = self._ctx
        assert task.link
        task.steering = list(ctx.task.steering)
        task.steering_count = len(ctx.task.steering)
        child_id = f"{task.link.root_id[:ID_CHARS]}/{child.name}-{task.key[:8]}"
        self._children[child_id] = child
        child_task = asyncio.create_task(self._execute_child(child_id, child, member, task, about, priority))
        try:
            ctx.show_details(ctx.format_summary(f"Waiting for {child.name}", about))
            while not child_task.done():
                await workflow.wait_condition(
                    lambda: bool(child_task.done() or child.questions or child.budget_request)
                )
                if child.questions:
                    await self._answer_question(child, child.questions.pop(0), task.key)
                elif kind := child.budget_request:
                    child.budget_request = None
                    await self._slices.extend(child.slice, kind, child_task)
                    await signal(child_id, REPLY_SIGNAL, asdict(child.slice.budget))
        except asyncio.CancelledError, Exception:
            await run_shielded(self._cancel_member(child_task, task.key, child.name))
            raise
        finally:
            del self._children[child_id]
            ctx.queue.mark_member(child_id, idle=False)
        return await run_shielded(self._record_member_result(child_task, task.key, child.name))

    async def _execute_child(
        self, child_id: str, child: _Child, member: MemberSettings, task: TaskState, about: str, priority: int
    ) -> Any:
        handle = await start_child(
            "AgentTask",
            args=[{"agent": child.name, "goal": self._ctx.build_preview(about) or child.name}, task.to_payload()],
            id=child_id,
            task_queue=member.task_queue,
            static_summary=format_ui_label(self._ctx.format_summary(child.name, about)),
            # Temporal's priorities run from 1, which goes first, to 5.
            priority=self._ctx.get_priority(None if priority == 5 else (12 - priority) // 2),
        )
        child.started = True
        for name, argument in child.early_signals:
            self._ctx.send_signal(child_id, name, argument)
        return await handle

    async def _cancel_member(self, child_task: asyncio.Task[Any], key: str, name: str) -> None:
        await stop(child_task)
        await self._record_member_result(child_task, key, name)

    async def _record_member_result(self, child_task: asyncio.Task[Any], key: str, name: str) -> MemberReport:
        """Get an ended member's report, and add what the member spent to this task's usage.

        A member whose workflow did not complete returns no report, so one is made from the ledger.
        """
        error = asyncio.CancelledError() if child_task.cancelled() else child_task.exception()
        if error is None:
            report = MemberReport.model_validate(child_task.result()["report"])
        elif isinstance(error, ChildWorkflowError | asyncio.CancelledError):
            cause = get_root_cause(error)
            kind = getattr(cause, "type", None) or type(cause).__name__
            status = {AgentDisabledError.failure_type: "unavailable", "CancelledError": "cancelled"}.get(kind, "failed")
            report = await self._collect_report(
                key, name, status, getattr(cause, "message", None) or "It was cancelled."
            )
        else:
            raise error
        self._ctx.budget.spent += report.usage
        for pending_id in report.withdrawn_ids:
            self._human_input.remove_member_request(pending_id, None)
            await self._human_input.notify_root(pending_id)
        return report

    async def _collect_report(
        self, key: str, name: str, status: Any, reason: str, limit: str | None = None
    ) -> MemberReport:
        request = CollectReportRequest(
            task=self._ctx.task.key, key=key, member=name, status=status, reason=reason, limit=limit
        )
        return await schedule(
            COLLECT_MEMBER_REPORT, request, self._ctx.format_summary(f"{name} is {status}", reason), local=True
        )

    async def _answer_question(self, child: _Child, question: dict[str, str], key: str) -> None:
        """Have this task's model answer a member's question."""
        ctx = self._ctx
        transcript = child.transcript.branch(f"q{question['id'][:6]}")
        transcript.add_prompt(
            "member_question", {"question": question["key"], "assignment": question["assignment"]}, name=child.name
        )
        try:
            reply = await self._model.request_structured_output(transcript, "reply", CoordinatorAnswer)
        except BudgetExhaustedError:
            reply = None
        response = Response(question["id"], "reject", "The coordinator cannot answer.", by=ctx.task.settings.agent)
        if reply and reply.answer.strip():
            response = Response(question["id"], "answer", reply.answer, by=ctx.task.settings.agent)
        answer = NoteRequest(
            **ctx.build_step(transcript.allocate_path(), response.text),
            name="answer",
            value=response.text,
            recipient=child.name,
            inbox=key,
        )
        await ctx.run(RECORD_NOTE, answer, ctx.format_summary(f"Answer {child.name}", response.text), local=True)
        await signal(question["member"], "perdure.decided", asdict(response))

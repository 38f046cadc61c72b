"""The permanent name, input type and result type of every activity. `activities/registry.py` binds the handlers."""

from dataclasses import dataclass

from perdure.core.payloads.base import BranchDecision, EmptyPayload, PayloadModel, StepValue, TaskRef
from perdure.core.payloads.jobs import (
    CaseRun,
    CaseSetup,
    CloseEvaluationRequest,
    FeedbackInput,
    FeedbackReview,
    GradeRequest,
    GroupReflectionsRequest,
    JudgeQuestion,
    ReflectionGroups,
    StoreFactRequest,
    StoreFactResult,
    StoreLessonRequest,
    SummarizeTurnsRequest,
)
from perdure.core.payloads.steps import (
    AnswerCheckRequest,
    AnswerCheckResult,
    CallOutcome,
    CallRef,
    EditCheckRequest,
    EditVerdict,
    ModelCallRequest,
    ModelCallResult,
    NoteRequest,
    PauseTurnRequest,
    PendingDecision,
    PendingRequest,
    Step,
    StrategyMethodRequest,
    ToolCallRequest,
    TurnStart,
)
from perdure.core.payloads.task import (
    AgentRef,
    BeginTaskRequest,
    CollectReportRequest,
    FinishTaskRequest,
    FinishTaskResult,
    FollowCallRequest,
    FollowCallResult,
    MemberReport,
    SideEffects,
    TaskSettings,
)


@dataclass(frozen=True)
class Operation[In: PayloadModel, Out: PayloadModel]:
    """Declares an activity. `name` is stored in Temporal's histories, and never changes."""

    name: str
    input_type: type[In]
    result_type: type[Out]


BEGIN_TASK = Operation("perdure.begin", BeginTaskRequest, TaskSettings)
WAIT_UNTIL_ENABLED = Operation("perdure.wait_until_enabled", AgentRef, EmptyPayload)
TAKE_TURN = Operation("perdure.take_turn", TaskRef, TurnStart)
PAUSE_TURN = Operation("perdure.pause_turn", PauseTurnRequest, EmptyPayload)
INTERRUPT_ACTIVITIES = Operation("perdure.interrupt", EmptyPayload, EmptyPayload)
CALL_MODEL = Operation("perdure.think", ModelCallRequest, ModelCallResult)
SETTLE_MODEL_CALL = Operation("perdure.settle_model_call", ModelCallRequest, ModelCallResult)
EXECUTE_TOOL_CALL = Operation("perdure.act", ToolCallRequest, CallOutcome)
RECORD_PENDING = Operation("perdure.ask", PendingRequest, PendingDecision)
NOTIFY_PENDING = Operation("perdure.notify", PendingRequest, EmptyPayload)
CHECK_EDIT = Operation("perdure.check_edit", EditCheckRequest, EditVerdict)
POLL_DEFERRED_CALL = Operation("perdure.poll", PendingRequest, PendingDecision)
FOLLOW_CALL = Operation("perdure.follow_call", FollowCallRequest, FollowCallResult)
CHECK_ANSWER = Operation("perdure.check", AnswerCheckRequest, AnswerCheckResult)
RECORD_NOTE = Operation("perdure.note", NoteRequest, EmptyPayload)
RECORD_BRANCH_DECISION = Operation("perdure.record_branch_decision", BranchDecision, StepValue)
CALL_STRATEGY_METHOD = Operation("perdure.evaluate", StrategyMethodRequest, StepValue)
COLLECT_MEMBER_REPORT = Operation("perdure.collect", CollectReportRequest, MemberReport)
WAIT_FOR_CALL = Operation("perdure.wait_for_call", CallRef, EmptyPayload)
LIST_SIDE_EFFECTS = Operation("perdure.writes", TaskRef, SideEffects)
FINISH_TASK = Operation("perdure.finish", FinishTaskRequest, FinishTaskResult)

SUMMARIZE_TURNS = Operation("perdure.fold", SummarizeTurnsRequest, StepValue)
STORE_EPISODE = Operation("perdure.archive", Step, StepValue)
STORE_FACT = Operation("perdure.keep", StoreFactRequest, StoreFactResult)

APPLY_FEEDBACK = Operation("perdure.feedback", FeedbackInput, FeedbackReview)
LEARN_LESSON = Operation("perdure.learn", Step, StepValue)
GROUP_REFLECTIONS = Operation("perdure.gather", GroupReflectionsRequest, ReflectionGroups)
STORE_DISTILLED_LESSON = Operation("perdure.distilled", StoreLessonRequest, StepValue)

OPEN_EVALUATION = Operation("perdure.evaluation.open", TaskRef, StepValue)
SET_UP_CASE = Operation("perdure.evaluation.set_up", CaseRun, CaseSetup)
GRADE_TASK = Operation("perdure.evaluation.grade", GradeRequest, JudgeQuestion)
CLOSE_EVALUATION = Operation("perdure.evaluation.close", CloseEvaluationRequest, EmptyPayload)

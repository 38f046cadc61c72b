"""The structured outputs that strategies request from a model. Plans have their own module.

Each has a permanent name, which is part of the ledger's keys. The names look like import paths, but nothing imports
them: keep them as they are when a class is moved or renamed.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator
from pydantic.json_schema import SkipJsonSchema

from perdure.core.payloads.base import PayloadModel, StructuredOutput
from perdure.core.payloads.plans import find_dependency_error
from perdure.core.utils.text import compute_digest, format_nearest_names, make_preview

MAX_FACTS = 8
# A long text is truncated instead of rejected, since a verbose reflection is still useful.
Sentence = Annotated[str, AfterValidator(lambda text: make_preview(text, 500))]


class Insight(StructuredOutput, name="perdure.workflows.reflection:Insight"):
    """A reflection on a failure, and the lesson drawn from it."""

    analysis: Sentence
    root_cause: Sentence
    improvement: Sentence
    lesson: Sentence


class _Aspects(StructuredOutput):
    goal: Sentence
    decisions: Sentence
    process: Sentence
    tools: Sentence
    quality: Sentence


class Review(Insight, _Aspects, name="perdure.workflows.experience:Review"):
    """A review of a whole task. The aspects come first, so that the lesson is generated after them."""


class DistilledProcedure(StructuredOutput, name="perdure.workflows.experience:Way"):
    """A procedure distilled from several reflections."""

    way: str = Field(min_length=1)


class Judgement(StructuredOutput, name="perdure.workflows.checks:Judgement"):
    """A judge's score for an answer."""

    score: float = Field(ge=0, le=1)
    # The schema asks for a short reason. A longer one is truncated, so that it does not invalidate the score.
    reason: Annotated[str, AfterValidator(lambda text: make_preview(text, 400))] = Field(
        json_schema_extra={"maxLength": 400}
    )


class CriterionVerdict(StructuredOutput, name="perdure.workflows.stepping:Met"):
    """Whether a step met its criterion."""

    reason: Sentence
    met: bool


class ReplanDecision(StructuredOutput, name="perdure.plans:Surprise"):
    """Whether the results of a stage require a new plan."""

    reason: Sentence
    change: bool


class ProgressAssessment(StructuredOutput, name="perdure.reflection:Progress"):
    """A periodic assessment of a long task's progress."""

    assessment: Sentence
    on_track: bool
    advice: Sentence = ""


class Rating(StructuredOutput, name="perdure.workflows.tree:Rating"):
    """The score of a node in a tree search."""

    score: float = Field(ge=0, le=1)
    solved: bool


class StrategyChoice(StructuredOutput, name="perdure.workflows.auto:Choice"):
    """The strategy that `Auto` selects, or its direct reply."""

    strategy: str
    reason: Sentence
    reply: str = ""

    @classmethod
    def get_field_choices(cls, context: dict[str, Any]) -> dict[str, list[str]]:
        """Return the allowed values of each field that is an enum in `context`."""
        return {"strategy": [*([] if context["output"] else ["reply"]), *context["given"]["among"]]}

    @model_validator(mode="after")
    def _validate_strategy(self, info: ValidationInfo) -> Self:
        if info.context and self.strategy not in (
            allowed_strategies := self.get_field_choices(info.context)["strategy"]
        ):
            raise ValueError(f"strategy must be one of {', '.join(allowed_strategies)}")
        return self


class RouteChoice(StructuredOutput, name="perdure.workflows.teams.router:Choice"):
    """The route that a router selects."""

    route: str
    confidence: float = Field(ge=0, le=1)

    @classmethod
    def get_field_choices(cls, context: dict[str, Any]) -> dict[str, list[str]]:
        """Return the allowed values of each field that is an enum in `context`."""
        return {"route": context["given"]["routes"]}

    @model_validator(mode="after")
    def _validate_route(self, info: ValidationInfo) -> Self:
        if info.context and self.route not in (routes := info.context["given"]["routes"]):
            raise ValueError(
                f"there is no route {self.route!r}; the routes are: {format_nearest_names(self.route, routes)}"
            )
        return self


class Conflicts(StructuredOutput, name="perdure.workflows.teams.parallel:Conflicts"):
    """The contradictions between the answers of parallel members."""

    conflicts: list[str] = Field(max_length=10)


class Assignment(PayloadModel):
    """A supervisor's assignment to one member."""

    id: str = Field(min_length=1, max_length=40)
    member: str
    task: str = Field(min_length=1)
    standard: str = ""
    after: list[str] = Field(default_factory=list)
    priority: int = Field(5, ge=1, le=10)
    seconds: float | None = Field(None, ge=0, lt=1e9)  # 0 also means no deadline

    @property
    def content_digest(self) -> str:
        """Identifies the assignment by `member` and `task`, whatever its `id`."""
        return compute_digest(self.member, self.task)[:12]


class SupervisorDecision(StructuredOutput, name="perdure.workflows.teams.supervisor:Directions"):
    """A supervisor's next assignments. An empty list ends the delegation."""

    assignments: list[Assignment] = Field(max_length=50)
    # Whether repeating a finished assignment accepts its result, instead of sending it back. The model's profile sets
    # this, and the model does not see it. Decisions in old histories lack the field, and for all of them it was true.
    repeating_accepts: SkipJsonSchema[bool] = True

    @classmethod
    def get_field_choices(cls, context: dict[str, Any]) -> dict[str, list[str]]:
        """Return the allowed values of each field that is an enum in `context`."""
        return {"member": list(context["members"])}

    @model_validator(mode="after")
    def _validate_dependencies(self, info: ValidationInfo) -> Self:
        if info.context:
            self.repeating_accepts = info.context.get("repeating_accepts", False)
            has_no_dependencies = len(self.assignments) == 1 and not info.context["given"]["done"]
            if has_no_dependencies and info.context.get("fills_unused_fields"):
                self.assignments[0].after = []
        dependencies = {assignment.id: assignment.after for assignment in self.assignments}
        if len(dependencies) < len(self.assignments):
            raise ValueError("two assignments have the same id")
        if info.context and (error := find_dependency_error(dependencies, info.context["given"]["done"])):
            raise ValueError(error)
        return self


class CoordinatorAnswer(StructuredOutput, name="perdure.workflows.delegation:Reply"):
    """A coordinator's answer to a member's question."""

    answer: str


class Fact(PayloadModel):
    """A fact about the user, extracted from a task."""

    text: str = Field(max_length=300)
    importance: int = Field(ge=1, le=10)


class Facts(StructuredOutput, name="perdure.workflows.remembering:Facts"):
    """The facts extracted from one task."""

    facts: list[Fact] = Field(json_schema_extra={"maxItems": MAX_FACTS})

    @model_validator(mode="after")
    def _keep_most_important(self) -> Self:
        """Drop the least important facts beyond `MAX_FACTS`. Rejecting the reply would drop all of them."""
        if len(self.facts) > MAX_FACTS:
            self.facts = sorted(self.facts, key=lambda fact: -fact.importance)[:MAX_FACTS]
        return self


class FactComparison(StructuredOutput, name="perdure.workflows.remembering:Comparison"):
    """How a new fact relates to stored ones. `old` has their numbers in the prompt."""

    relation: Literal["same", "update", "unrelated"]
    old: list[int] = Field(max_length=5)


class GradeVerdict(StructuredOutput, name="perdure.workflows.evals:Verdict"):
    """An evaluation judge's verdict. The reason comes first, so that the verdict is generated after it."""

    reason: Sentence
    meets: bool

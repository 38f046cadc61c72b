"""The typed contents of the ledger's `message` column, for every kind of action except a model call.

A model call stores an `Exchange` in that column. The aliases are the stored JSON keys, and must not change.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any

from pydantic import Field, PlainSerializer

from perdure.core.payloads.base import PayloadModel
from perdure.core.payloads.contract import Decision, Usage
from perdure.core.payloads.task import TaskOutcome


class ActionMetadata(PayloadModel):
    """The metadata that any kind of action can have."""

    # The traceback of a call's latest error, or of the error that an `error` note records.
    traceback: str | None = None
    # If the action holds an answer: its validated output, and references to the files that the agent created.
    typed_output: Any = Field(default=None, alias="output")
    enclosed_references: list[Any] = Field(default_factory=list, alias="enclosed")
    # In the result of an unfinished member: the answer, without the reason that is appended for the coordinator.
    answer_text: str | None = Field(default=None, alias="answer")

    def to_payload(self) -> dict[str, Any]:
        """Serialize the fields that were set explicitly, including those that equal their default."""
        return self.model_dump(exclude_unset=True)


class CallMetadata(ActionMetadata):
    """The metadata of a tool call or an undo."""

    # The tool version that the arguments were written for, if another version ran them.
    arguments_version: str | None = Field(default=None, alias="written_for")
    # If set, the only fields of the result that are shown to a model.
    key_fields: list[str] | None = Field(default=None, alias="fields")
    # If the tool is another agent: that agent's usage, which is zero until it has ended.
    agent_usage: Usage | None = Field(default=None, alias="spent")
    # If the tool searches memory or knowledge: the serialized `Quote`s in its result.
    retrieved_quotes: list[dict[str, str]] | None = Field(default=None, alias="retrieved")


@dataclass(frozen=True, kw_only=True)
class Vote:
    """A person's response to a pending request, as the audit trail stores it."""

    decision: Decision
    by: str | None = None
    text: str | None = None
    roles: list[str] | None = None
    note: str | None = None
    arguments: dict[str, Any] | None = None
    at: Annotated[datetime, PlainSerializer(datetime.isoformat)]


class WaitMetadata(ActionMetadata):
    """The metadata of a wait. Votes are stored here because they have private notes, and models can see `output`."""

    votes: list[Vote] = Field(default_factory=list)
    # The id of the waiting workflow, if it is a repair workflow and not the task's own.
    repair_workflow_id: str | None = Field(default=None, alias="repair")


class NoteMetadata(ActionMetadata):
    """The metadata of a note or a message. Which fields are set depends on the note's `name`."""

    # A strategy method's note: the value that is returned to the workflow.
    value: Any = None
    # `reflections`: the keys of the notes that were gathered.
    source_keys: list[str] = Field(default_factory=list, alias="from")
    # `review`: the outcome of the task that is to be reviewed.
    task_outcome: Annotated[TaskOutcome, PlainSerializer(TaskOutcome.to_payload)] | None = Field(
        default=None, alias="ending"
    )
    # `lesson`: the word stems in the lesson that came from the user's own data.
    private_stems: list[str] = Field(default_factory=list, alias="borrowed")

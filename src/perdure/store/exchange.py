"""The ledger's record of one model call. The aliases are the stored JSON keys, and must not change."""

from datetime import datetime
from typing import Any

from pydantic import Field, model_validator

from perdure.core import upcasting
from perdure.core.payloads.base import PayloadModel, ReplyFault
from perdure.core.payloads.files import FileInfo
from perdure.core.utils.text import count_bytes, to_text

MESSAGE_OVERHEAD_BYTES = 24  # the estimated size of a message's framing


class RequestedCall(PayloadModel):
    """A tool call that the model requested."""

    id: str
    tool: str
    # A string if the model's arguments were not a JSON object.
    arguments: dict[str, Any] | str = Field(default_factory=dict)


class PromptResult(PayloadModel):
    """A tool result as the prompt shows it."""

    text: str
    clipped: bool = False


class PromptFile(PayloadModel):
    """A file in a prompt. `text` is its extracted text, the reason why it is unreadable, or its caption."""

    file: FileInfo
    text: str
    heading: str  # identifies the file without its content
    # If the file was sent natively: its size in prompt bytes.
    native_size: int = 0
    # If a PDF was sent natively: a hash of the masking rules that found no secret in it.
    masking_rules_hash: str | None = Field(default=None, alias="checked")
    is_complete: bool = Field(default=True, alias="whole")  # false if `text` omits readable content
    image_index: int | None = None  # the index of the page or tile

    @property
    def key(self) -> str:
        """Identifies what is sent for this entry: a PDF, or one image."""
        return f"{self.file.id}/{self.image_index}"

    @property
    def size(self) -> int:
        """The number of bytes that this item counts for in a request."""
        return count_bytes(self.text) + MESSAGE_OVERHEAD_BYTES + self.native_size


class Exchange(PayloadModel):
    """The messages that one model call added to the prompt, exactly as they were sent, and the model's reply."""

    results: list[PromptResult] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    # Persistent notes outlive this exchange. Carried notes are the persistent notes of exchanges that left the window.
    persistent_notes: list[str] = Field(default_factory=list, alias="lasting")
    carried_notes: list[str] = Field(default_factory=list, alias="carried")
    files: list[PromptFile] = Field(default_factory=list)
    reads_files: bool = False  # the model has the tool that reads files
    files_refused: bool = False  # the provider has rejected a request of this transcript that had a native file
    has_clipped_note: bool = Field(default=False, alias="paged")  # a note holds a clipped result
    steering: list[str] = Field(default_factory=list)  # the notes that the user sent
    # In a conversation: the prompt bytes that were allotted to the earlier turns,
    # and the time at which this turn last started.
    history_max_bytes: int | None = Field(default=None, alias="history_room")
    as_of: datetime | None = None
    may_withdraw: bool = False
    # A placeholder was restored in a tool's arguments, so its secret can appear in a result.
    has_restored_secrets: bool = Field(default=False, alias="restores")

    text: str = ""
    calls: list[RequestedCall] = Field(default_factory=list)
    # The provider's own message, kept only when it holds more than text and calls, such as signed thinking.
    provider_message: dict[str, Any] | None = Field(default=None, alias="original")
    output: Any = None
    fault: ReplyFault | None = None
    detail: str = ""
    feedback: str | None = None

    withheld: bool = False  # the reply must pass checks before a user may see it
    request_key: str | None = None  # of the `OpenRequest` that produced the reply

    limit: str | None = None
    # The tools were withheld, and earlier calls were shown as plain text.
    is_plain_text: bool = Field(default=False, alias="plain")
    window_length: int = Field(default=0, alias="kept")
    # `tokens` is the provider's count up to the end of this exchange.
    # `fixed_bytes` is the size of that prompt's fixed part, such as its instructions and tools.
    tokens: int = 0
    fixed_bytes: int = Field(default=0, alias="fixed")
    # The token limit for this transcript's later replies, once a reply has exceeded the default.
    max_tokens: int | None = None
    # For a model whose reasoning is bound to the prompt's prefix: a digest of that prefix.
    prefix: str | None = None
    # The provider's service tier, if it affects the price.
    tier: dict[str, str] = Field(default_factory=dict)

    _upcast = model_validator(mode="before")(upcasting.upcast_exchange)

    @property
    def is_unfinished(self) -> bool:
        """Whether the reply was truncated."""
        return self.fault == "unfinished"

    @property
    def input_texts(self) -> list[str]:
        """The text of the notes and files, without the tool results."""
        return [*self.notes, *(file.text for file in self.files)]

    @property
    def request_bytes(self) -> int:
        """The size of the exchange's input, including files and message overhead."""
        texts = [*self.notes, *(result.text for result in self.results)]
        return sum(count_bytes(text) + MESSAGE_OVERHEAD_BYTES for text in texts) + sum(file.size for file in self.files)

    @property
    def reply_bytes(self) -> int:
        """The size of the exchange's reply, including message overhead."""
        calls = [call.id + call.tool + to_text(call.arguments) for call in self.calls]
        texts = [to_text(self.provider_message)] if self.provider_message else [self.text, *calls]
        return sum(count_bytes(text) + MESSAGE_OVERHEAD_BYTES for text in texts)

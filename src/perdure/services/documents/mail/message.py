"""The format-independent model of an e-mail, which the MIME and Outlook parsers produce."""

from dataclasses import dataclass, field

from perdure.services.documents.results import (
    EmbeddedFile,
    FileText,
    UnreadableFileError,
)

MAX_NESTING_DEPTH = 10


@dataclass
class Message:
    """A parsed e-mail. `headers` has only the headers that a mail client displays."""

    headers: dict[str, str] = field(default_factory=dict)
    bodies: list[FileText] = field(default_factory=list)
    attachments: list[EmbeddedFile] = field(default_factory=list)
    attached_messages: list[Message] = field(default_factory=list)
    omissions: list[str] = field(default_factory=list)


def check_nesting_depth(depth: int) -> None:
    """Raise `UnreadableFileError` if `depth`, the number of enclosing messages, exceeds `MAX_NESTING_DEPTH`."""
    if depth > MAX_NESTING_DEPTH:
        raise UnreadableFileError(
            f"has messages nested more than {MAX_NESTING_DEPTH} deep", "save the inner ones as files"
        )

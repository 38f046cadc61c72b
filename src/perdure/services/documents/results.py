"""The result of converting a file, and the error for a file that cannot be converted."""

from dataclasses import dataclass, field

MAX_TEXT_CHARS = 64_000_000
HIDDEN_TEXT = "hidden text"  # an entry of `FileText.omissions`
_MAX_CAUSE_CHARS = 100


class UnreadableFileError(Exception):
    """A file has an unsupported format, is damaged or encrypted, or exceeds a limit.

    Args:
        reason: A predicate whose subject is the file, such as "needs a password". Models and users both see it.
        remedy: The action that fixes the problem. Only users see it, because a model cannot act on it.
        scanned_page_count: The page count of a valid PDF that has no text layer, and 0 for any other file.
    """

    def __init__(self, reason: str, remedy: str = "", scanned_page_count: int = 0) -> None:
        super().__init__(f"{reason}; {remedy}" if remedy else reason)
        self.reason = reason
        self.remedy = remedy
        self.scanned_page_count = scanned_page_count


def build_password_error() -> UnreadableFileError:
    """Return the error for a file that is encrypted with a password."""
    return UnreadableFileError("needs a password", "save a copy without one")


def build_parse_error(format_name: str, cause: Exception | str) -> UnreadableFileError:
    """Return the error for a file that its parser rejected. `format_name` is a noun, such as "Office file"."""
    return UnreadableFileError(f"is not a readable {format_name} ({str(cause)[:_MAX_CAUSE_CHARS]})", "save it again")


@dataclass(frozen=True)
class EmbeddedFile:
    """An e-mail attachment, or an image that has been encoded for a model."""

    name: str
    media_type: str | None
    data: bytes


@dataclass
class FileText:
    """The content that a converter extracted from a file.

    Attributes:
        parts: Pairs of page number and Markdown text. Only a PDF has page numbers; any other file is a single part.
        omissions: Descriptions of the content that is not in `parts`, such as "pictures on page 2".
        attachments: The attachments of an e-mail.
        images: The pages or tiles of an image, in reading order.
        hidden_text: The invisible text of a PDF. A provider that receives the PDF would extract it, so it is checked
            for secrets.
    """

    parts: list[tuple[int | None, str]]
    omissions: list[str] = field(default_factory=list)
    attachments: list[EmbeddedFile] = field(default_factory=list)
    images: list[EmbeddedFile] = field(default_factory=list)
    hidden_text: str = ""

    def __post_init__(self) -> None:
        self.omissions = list(dict.fromkeys(self.omissions))
        if self.character_count > MAX_TEXT_CHARS:
            raise UnreadableFileError(f"has more than {MAX_TEXT_CHARS:,} characters of text", "split it")

    @property
    def character_count(self) -> int:
        """The total length of the text in `parts`."""
        return sum(len(text) for _, text in self.parts)

    def join_parts(self) -> str:
        """Return all text followed by `omissions`, with page markers if there are several pages."""
        has_several_pages = len(self.parts) > 1
        texts = [f"[Page {page}]\n{text}" if page and has_several_pages else text for page, text in self.parts]
        notes = [f"[Left out: {omission}]" for omission in self.omissions]
        return "\n\n".join([*texts, *notes]).strip()

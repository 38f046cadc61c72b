"""Extracts the representations of a task's file that a model can receive: text, images or the original PDF."""

import mimetypes
from dataclasses import dataclass, replace
from posixpath import splitext

from perdure.app.file import File
from perdure.services.documents import reader
from perdure.services.documents.formats import DOCUMENT_SUFFIXES, Format, detect_file_type, resolve_charset
from perdure.services.documents.results import (
    FileText,
    UnreadableFileError,
)

PDF_MEDIA_TYPE = "application/pdf"
# The strictest major provider accepts 32 MB in a request, after base64 encoding.
_MAX_PDF_BYTES = 15_000_000
_MAX_PDF_PAGES = 100
_OBJECT_OVERHEAD_BYTES = 1000


@dataclass(frozen=True)
class ExtractedContents:
    """The representations of one file.

    Attributes:
        text: The extracted text, followed by its omissions.
        unreadable_reason: Why `text` is empty, as a predicate whose subject is the file.
        pdf: The original file, if it is a PDF within the providers' limits.
        hidden_text: The invisible text of a PDF.
        page_count: The number of pages of a PDF.
        is_scan: Whether the file is a PDF without a text layer, which `render_scan` can convert to images.
        images: The pages or tiles of an image.
        image_omissions: Descriptions of the content that `images` lacks.
        attachments: The attachments of an e-mail.
    """

    text: str = ""
    unreadable_reason: str = ""
    pdf: File | None = None
    hidden_text: str = ""
    page_count: int = 1
    is_scan: bool = False
    images: tuple[File, ...] = ()
    image_omissions: tuple[str, ...] = ()
    attachments: tuple[File, ...] = ()

    @property
    def memory_bytes(self) -> int:
        """The approximate size of this object, for cache accounting."""
        file_bytes = sum(len(file.data) for file in (*self.images, *self.attachments, self.pdf) if file)
        return _OBJECT_OVERHEAD_BYTES + len(self.text) + len(self.hidden_text) + file_bytes


def extract_contents(file: File) -> ExtractedContents:
    """Convert `file`, and report any failure in `unreadable_reason`. This blocks while the converter runs."""
    charset = file.media_type.partition("; charset=")[2]
    try:
        file_type = detect_file_type(file.data, _choose_suffix(file), resolve_charset(charset))
    except UnreadableFileError as error:
        return ExtractedContents(unreadable_reason=error.reason)

    if file_type.format is Format.CSV:  # CSV needs fewer tokens than a Markdown table
        file_type = replace(file_type, format=Format.TEXT)
    try:
        contents = _build_contents(file.name, reader.read_file(file.data, file_type))
    except UnreadableFileError as error:
        page_count = error.scanned_page_count
        contents = ExtractedContents(unreadable_reason=error.reason, page_count=page_count, is_scan=page_count > 0)

    if file_type.guessed_encoding and not contents.text.isascii():
        note = f"[The encoding {file_type.guessed_encoding} is a guess, so non-ASCII characters may be wrong.]"
        return replace(contents, text=f"{contents.text}\n\n{note}")

    is_within_limits = 0 < contents.page_count <= _MAX_PDF_PAGES and len(file.data) <= _MAX_PDF_BYTES
    if file_type.format is Format.PDF and is_within_limits:
        return replace(contents, pdf=File(file.name, PDF_MEDIA_TYPE, file.data))
    return contents


def render_scan(file: File) -> ExtractedContents:
    """Render the pages of a PDF as images. This blocks while the converter runs."""
    try:
        return _build_contents(file.name, reader.render_pdf_pages(file.data))
    except UnreadableFileError as error:
        return ExtractedContents(unreadable_reason=str(error))


def _build_contents(name: str, result: FileText) -> ExtractedContents:
    if result.images:
        images = tuple(File(name, image.media_type, image.data) for image in result.images)
        return ExtractedContents(
            unreadable_reason="is an image", images=images, image_omissions=tuple(result.omissions)
        )
    text = result.join_parts()
    attachments = tuple(File(file.name, file.media_type, file.data) for file in result.attachments)
    return ExtractedContents(
        text,
        "" if text else "is empty",
        hidden_text=result.hidden_text,
        page_count=len(result.parts),
        attachments=attachments,
    )


def _choose_suffix(file: File) -> str:
    """Return the suffix of the file name if it is a document suffix, and otherwise prefer that of the media type."""
    name_suffix = splitext(file.name)[1].lower()
    for suffix in (name_suffix, mimetypes.guess_extension(file.media_type.partition(";")[0])):
        if suffix and suffix in DOCUMENT_SUFFIXES:
            return suffix
    return name_suffix

"""Detects a file's format and encoding from its bytes, with chardet, and decodes text."""

import re
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from enum import StrEnum

import chardet
import webencodings

from perdure.services.documents.results import (
    UnreadableFileError,
)


class Format(StrEnum):
    """A family of file formats. Except for `TEXT` and `UNSUPPORTED`, each value is the name of a converter."""

    CONTAINER = "container"  # a ZIP or OLE file; only the converter subprocess opens it to identify the document type
    CSV = "csv"
    HTML = "html"
    IMAGE = "image"
    MAIL = "mail"
    MARKDOWN = "markdown"
    MDX = "mdx"
    PDF = "pdf"
    RTF = "rtf"
    TEXT = "text"
    TNEF = "tnef"
    UNSUPPORTED = "unsupported"


# Text formats have no signature, so the suffix distinguishes them.
TEXT_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".rst", ".xml", ""), Format.TEXT),
    **dict.fromkeys((".md", ".markdown"), Format.MARKDOWN),
    **dict.fromkeys((".html", ".htm", ".xhtml"), Format.HTML),
    **dict.fromkeys((".csv", ".tsv"), Format.CSV),
    **dict.fromkeys((".eml", ".mht", ".mhtml"), Format.MAIL),
    ".mdx": Format.MDX,
}
# Many programs export HTML or CSV under these suffixes, because Office opens them.
LEGACY_SUFFIXES = (".doc", ".xls", ".rtf", ".msg")
BINARY_SUFFIXES = (
    *(".pdf", ".docx", ".docm", ".xlsx", ".xlsm", ".pptx", ".pptm", ".ppsx", ".ppt", ".pps"),
    *(".odt", ".ods", ".odp"),
)
DOCUMENT_SUFFIXES = (*TEXT_FORMATS, *LEGACY_SUFFIXES, *BINARY_SUFFIXES)
FORMAT_NAMES = "PDF, Office, OpenDocument, RTF, e-mail, CSV, HTML, XML, Markdown or text"
TNEF_SIGNATURE = bytes.fromhex("789f3e22")

_UNKNOWN_MEDIA_TYPE = "application/octet-stream"
_IMAGE_MEDIA_TYPE = re.compile(r"image/(a?png|jpeg|webp|gif|tiff|bmp|avif|hei[cf]|jp2|jpx|x-portable-)")
_CONTAINER_SIGNATURES = (b"PK\x03\x04", bytes.fromhex("d0cf11e0"))
_HTML_START = re.compile(
    r"\s*(<\?xml[^>]*>\s*|<!--.*?-->\s*)*+<(!doctype html|html|head|body|meta|table)\b", re.IGNORECASE | re.DOTALL
)
_HEADER_BYTES = 100_000
_DECLARED_CONFIDENCE = 0.95  # what chardet reports for an encoding that HTML or XML declares
# Rare code pages are not candidates: a short text in a common one would often match them better by chance.
_CANDIDATE_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *(f"cp{code_page}" for code_page in (850, 874, 932, 949, *range(1250, 1259))),
    *(f"iso8859-{part}" for part in (1, 2, 5, 6, 7, 8, 9, 13, 15)),
    *("big5hkscs", "euc-jp", "euc-kr", "gb18030", "iso2022-jp", "koi8-r", "koi8-u", "mac-roman", "shift_jis"),
)


@dataclass(frozen=True)
class FileType:
    """The detected format of a file."""

    format: Format
    media_type: str
    text: str | None = None  # the decoded file, if it is text
    guessed_encoding: str | None = None  # the legacy encoding of `text`, if nothing declares it


def detect_file_type(data: bytes, suffix: str = "", encoding: str | None = None) -> FileType:
    """Return the type of `data`, and decode it if it is text.

    Args:
        data: The whole file.
        suffix: The file name's suffix, in lower case.
        encoding: The encoding to use if `data` is not Unicode. Without it, the declared or detected one is used.

    Raises:
        UnreadableFileError: `data` is not valid in `encoding`.
    """
    media_type, detected_encoding, is_guess = _detect_encoding(data)
    if data.startswith(_CONTAINER_SIGNATURES):
        return FileType(Format.CONTAINER, media_type)
    if data.startswith(TNEF_SIGNATURE):
        return FileType(Format.TNEF, "application/ms-tnef")
    if data[:100].lstrip().startswith(b"{\\rtf"):
        return FileType(Format.RTF, "application/rtf")
    if _IMAGE_MEDIA_TYPE.match(media_type):
        return FileType(Format.IMAGE, media_type)
    if _is_mail(data, suffix):
        return FileType(Format.MAIL, "message/rfc822")
    # Viewers accept other bytes before a PDF's header.
    if media_type == "application/pdf" or (b"%PDF-" in data[:1024] and b"startxref" in data[-1024:]):
        return FileType(Format.PDF, "application/pdf")
    is_named_as_text = encoding is not None and media_type == _UNKNOWN_MEDIA_TYPE
    if detected_encoding is None and not is_named_as_text:
        return FileType(Format.UNSUPPORTED, media_type)
    text = _decode_with_override(data, detected_encoding, encoding)
    guessed_encoding = detected_encoding if is_guess and not encoding else None
    return FileType(_choose_text_format(text, suffix), media_type, text, guessed_encoding)


def resolve_charset(charset: str) -> str | None:
    """Return the Python codec for the `charset` parameter of a media type, or None if the label is unknown."""
    web_encoding = webencodings.lookup(charset)  # maps a label as browsers do, such as Latin-1 to cp1252
    if web_encoding and web_encoding.name not in ("replacement", "x-user-defined"):
        return str(web_encoding.codec_info.name)
    return charset if charset in _CANDIDATE_ENCODINGS else None


def decode_text(data: bytes, charset: str | None = None) -> str:
    """Decode a part of a message. `charset` is the label that the sender declared, which may be wrong or unknown."""
    detected_encoding = _detect_encoding(data)[1] or "cp1252"
    declared_encoding = webencodings.lookup(charset or "")  # maps a label as browsers do, such as Latin-1 to cp1252
    if declared_encoding and charset != "us-ascii" and not detected_encoding.startswith("utf"):
        return str(declared_encoding.codec_info.decode(data, "replace")[0])
    return data.decode(detected_encoding, "replace")


def build_unsupported_error(media_type: str) -> UnreadableFileError:
    """Return the error for a file of a `media_type` that has no converter."""
    remedy = f"save it as {FORMAT_NAMES}"
    if media_type == _UNKNOWN_MEDIA_TYPE:
        return UnreadableFileError("is binary data of an unknown format", remedy)
    return UnreadableFileError(f"has the format {media_type}, which cannot be read", remedy)


def _detect_encoding(data: bytes) -> tuple[str, str | None, bool]:
    """Return the media type, the encoding unless `data` is binary, and whether that is a statistical guess."""
    sample = data.rstrip(b"\0") if data.endswith(b"\0" * 4) and b"\0" not in data[:4] else data
    result = chardet.detect(
        sample,
        max_bytes=len(sample) + 1,
        include_encodings=_CANDIDATE_ENCODINGS,
        prefer_superset=True,
        compat_names=False,
    )
    encoding = result["encoding"]
    is_legacy = encoding is not None and not encoding.startswith("utf") and not sample.isascii()
    is_guess = is_legacy and result["confidence"] < _DECLARED_CONFIDENCE
    return result["mime_type"] or _UNKNOWN_MEDIA_TYPE, encoding, is_guess


def _decode_with_override(data: bytes, detected_encoding: str | None, named_encoding: str | None) -> str:
    if detected_encoding and (detected_encoding.startswith("utf") or not named_encoding):
        return data.decode(detected_encoding, "replace")
    try:
        return data.decode(named_encoding or "utf-8")
    except UnicodeError:
        raise UnreadableFileError(
            f"is not valid {named_encoding}", "save it as UTF-8, or name its true encoding"
        ) from None


def _is_mail(data: bytes, suffix: str) -> bool:
    """Return whether `data` is a MIME message. A note that merely begins with "From:" is not one."""
    headers = BytesHeaderParser().parsebytes(data[:_HEADER_BYTES].removeprefix(b"\xef\xbb\xbf").lstrip())
    if TEXT_FORMATS.get(suffix) is Format.MAIL:
        return any(name in headers for name in ("From", "To", "Subject", "Content-Type"))
    is_mime = "MIME-Version" in headers and "Content-Type" in headers
    return is_mime or ("From" in headers and ("Message-ID" in headers or "Received" in headers))


def _choose_text_format(text: str, suffix: str) -> Format:
    may_be_web_page = suffix in ("", *LEGACY_SUFFIXES, *BINARY_SUFFIXES)
    if may_be_web_page and _HTML_START.match(text[:_HEADER_BYTES]):
        return Format.HTML
    text_format = TEXT_FORMATS.get(suffix, Format.TEXT)
    return Format.TEXT if text_format is Format.MAIL else text_format

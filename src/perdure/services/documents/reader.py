"""Reads a file's text, images and attachments.

Each conversion runs in a subprocess, so that no file can exhaust a worker's memory, crash it or block it.
"""

import base64
import json
import re
import subprocess
import sys
import unicodedata

from perdure.core.utils.text import replace_surrogates
from perdure.services.documents.formats import FileType, Format, build_unsupported_error
from perdure.services.documents.results import (
    EmbeddedFile,
    FileText,
    UnreadableFileError,
)

MAX_MEMORY_MEGABYTES = 1024  # for converting one file
CONVERSION_TIMEOUT_SECONDS = 120

_ANSI_COLOR_CODES = re.compile(r"\x1b\[[\d;]{0,30}m")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x1f\ufeff]")
# Markdown that does not match needs no conversion, which saves starting a subprocess.
_HTML_IN_MARKDOWN = re.compile(
    r"<!--|\{/\*|\]:[ \t]*(?:#|<>)|<(?:table|style|script)|<\w[^<>]{0,500}(?:hidden|none)", re.I
)


def read_file(data: bytes, file_type: FileType) -> FileText:
    """Extract the visible content of `data`, whose type is from `detect_file_type`. This blocks.

    Raises:
        UnreadableFileError: The format is unsupported, or the file is damaged, encrypted or over a limit.
    """
    if file_type.format is Format.UNSUPPORTED:
        raise build_unsupported_error(file_type.media_type)
    if file_type.text is None:
        return _run_converter(file_type.format, data)

    text = _remove_control_characters(file_type.text)
    is_markdown = file_type.format in (Format.MARKDOWN, Format.MDX)
    if file_type.format is Format.TEXT or (is_markdown and not _HTML_IN_MARKDOWN.search(text)):
        return FileText([(None, text)])
    return _run_converter(file_type.format, text.encode())


def render_pdf_pages(data: bytes) -> FileText:
    """Return a PDF's pages as images. This blocks."""
    return _run_converter("pdf-pages", data)


def _run_converter(converter_name: str, data: bytes) -> FileText:
    command = [sys.executable, "-P", "-m", f"{__package__}.converter", converter_name, str(MAX_MEMORY_MEGABYTES)]
    try:
        process = subprocess.run(command, input=data, capture_output=True, timeout=CONVERSION_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise UnreadableFileError(f"takes more than {CONVERSION_TIMEOUT_SECONDS} s to convert", "split it") from None
    if process.returncode:
        raise UnreadableFileError(
            f"is damaged, or needs more than {MAX_MEMORY_MEGABYTES} MB to convert", "save it again, or split it"
        )

    reply = json.loads(process.stdout)
    if "reason" in reply:
        raise UnreadableFileError(replace_surrogates(reply["reason"]), reply["remedy"], reply["scanned_page_count"])
    return FileText(
        parts=[(page, _clean_output(text)) for page, text in reply["parts"]],
        omissions=[_clean_output(omission) for omission in reply["omissions"]],
        attachments=[_parse_embedded_file(fields) for fields in reply["attachments"]],
        images=[_parse_embedded_file(fields) for fields in reply["images"]],
        hidden_text=_clean_output(reply["hidden_text"]),
    )


def _parse_embedded_file(fields: dict[str, str]) -> EmbeddedFile:
    return EmbeddedFile(_clean_output(fields["name"]), fields["media_type"], base64.b64decode(fields["data"]))


def _clean_output(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("", _normalize_text(text))


def _remove_control_characters(text: str) -> str:
    text, control_count = _CONTROL_CHARACTERS.subn("", _normalize_text(text.rstrip("\0")))
    if control_count > 2 + len(text) / 50:
        raise UnreadableFileError(
            "is not text, since it has many control characters", "if it is text, save it as UTF-8"
        )
    return text


def _normalize_text(text: str) -> str:
    """Return `text` in NFC, without ANSI color codes, and with normalized spaces and line endings."""
    text = _ANSI_COLOR_CODES.sub("", replace_surrogates(text)).replace("\xa0", " ")
    return unicodedata.normalize("NFC", re.sub(r"\r+\n|[\r\f\u2028]", "\n", text))

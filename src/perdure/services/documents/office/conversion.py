"""Converts a document in three steps: preprocess it, parse it with anydoc, and append any text that anydoc dropped."""

import re
import struct
from itertools import groupby

import anydoc

from perdure.services.documents import markup
from perdure.services.documents.office.doc import prepare_doc
from perdure.services.documents.office.docx import prepare_docx
from perdure.services.documents.office.loss_check import LossCheck, PreparedDocument
from perdure.services.documents.office.opendocument import prepare_opendocument
from perdure.services.documents.office.package import Package
from perdure.services.documents.office.ppt import convert_ppt
from perdure.services.documents.office.pptx import prepare_pptx
from perdure.services.documents.office.rendering import Renderer
from perdure.services.documents.office.rtf import prepare_rtf
from perdure.services.documents.office.xls import prepare_xls
from perdure.services.documents.office.xlsx import prepare_xlsx
from perdure.services.documents.results import (
    FileText,
    UnreadableFileError,
    build_parse_error,
    build_password_error,
)

_SEPARATOR_LINE = re.compile(rb"\Asep=.\n")  # a hint for Excel
_QUOTED_FIELD = re.compile(rb'(?<![^,;|\t\n])"(?:[^"]|"")*+"(?![^ ,;|\t\n])')
_UNCLOSED_FIELD = re.compile(rb'(?<![^,;|\t\n])"[^"\n]*+\n')
_PAGE_NUMBER = re.compile(r"[\s-]*(page)?\s*\d{0,3}\s*((of|/)\s*\d{0,3})?[\s-]*", re.IGNORECASE)
_OOXML_PREPARERS = {"docx": prepare_docx, "xlsx": prepare_xlsx, "pptx": prepare_pptx}


def convert_csv(data: bytes) -> FileText:
    """Convert UTF-8 CSV to a Markdown table. anydoc detects the delimiter."""
    data = _SEPARATOR_LINE.sub(b"", data)
    if not data.strip():
        return FileText([])
    if _UNCLOSED_FIELD.search(_QUOTED_FIELD.sub(b"", data)):
        raise UnreadableFileError(
            "has a quotation mark that is never closed, which joins its rows", "close or remove it"
        )
    return FileText([(None, Renderer(LossCheck([])).render_blocks(_parse_document(data, "csv").blocks))])


def convert_rtf(data: bytes) -> FileText:
    """Convert an RTF document."""
    return convert_document(data, "rtf")


def convert_document(data: bytes, document_format: anydoc.Format) -> FileText:
    """Convert a document to Markdown. anydoc's `document_format` "xlsx" includes .xls."""
    try:
        if document_format == "ppt":
            result = convert_ppt(data)
        else:
            result = _convert_prepared(_prepare_document(data, document_format), document_format)
    except (struct.error, OSError, ValueError, LookupError) as error:
        raise _build_document_error(document_format, error) from None
    if not result.parts[0][1].strip() and result.omissions:
        raise UnreadableFileError(f"has no text, only {', '.join(result.omissions)}")
    return result


def _prepare_document(data: bytes, document_format: anydoc.Format) -> PreparedDocument:
    if document_format == "rtf":
        return prepare_rtf(data)
    if not data.startswith(b"PK"):
        return prepare_doc(data) if document_format == "doc" else prepare_xls(data)
    package = Package(data)
    document = PreparedDocument(b"")
    if prepare := _OOXML_PREPARERS.get(document_format):
        for relationship in package.get_relationships("").values():
            if relationship.type == "officeDocument":
                prepare(package, relationship.target, document)
    else:
        prepare_opendocument(package, document)
    document.omissions += [f"the damaged part {name}" for name in package.damaged_parts]
    document.data = package.build_archive()
    return document


def _convert_prepared(document: PreparedDocument, document_format: anydoc.Format) -> FileText:
    parsed_document = _parse_document(document.data, document_format)
    loss_check = LossCheck(document.texts)
    renderer = Renderer(loss_check)
    if document_format in ("pptx", "odp"):
        body = renderer.render_slides(parsed_document.blocks)
    elif document_format in ("xlsx", "ods"):
        body = renderer.render_sheets(parsed_document.blocks)
        if len(document.sheet_names) == 1 and body.strip() and not body.startswith("## "):
            body = f"## {document.sheet_names[0]}\n\n{body}"  # anydoc names a sheet only if there are several
    else:
        body = renderer.render_document(parsed_document)

    margin_lines = dict.fromkeys(" ".join(line.split()) for line in document.margin_lines)
    blocks = [
        *(markup.escape_block_syntax(line) for line in margin_lines if not _PAGE_NUMBER.fullmatch(line)),
        body.strip(),
    ]
    for location, entries in groupby(loss_check.list_lost_texts(document.charts), lambda entry: entry[0]):
        blocks.append(f"# {location}: other text" if location else "# Other text")
        blocks += [markup.escape_block_syntax(text) for _, text in entries]
    lost_equations = ["equations"] if renderer.equation_count < document.equation_count else []
    return FileText([(None, "\n\n".join(filter(None, blocks)))], [*document.omissions, *lost_equations])


def _parse_document(data: bytes, document_format: anydoc.Format) -> anydoc.Document:
    try:
        return anydoc.to_document(data, document_format)
    except anydoc.ResourceLimitError as error:
        raise UnreadableFileError(f"is too large to convert ({str(error)[:100]})", "split it") from None
    except anydoc.EncryptedError:
        raise build_password_error() from None
    except anydoc.ConvertError as error:
        raise _build_document_error(document_format, error) from None


def _build_document_error(document_format: anydoc.Format, error: Exception) -> UnreadableFileError:
    format_name = "Excel" if document_format == "xlsx" else f".{document_format}"
    return build_parse_error(f"{format_name} file", error)

"""Reads the parts of an Excel 97-2003 file (MS-XLS) that anydoc ignores: fonts, headers, text boxes and visibility."""

import io
import struct
from collections.abc import Iterator
from itertools import pairwise

import olefile
import xlrd  # type: ignore[import-untyped]

from perdure.services.documents.office.loss_check import PreparedDocument, SourceText
from perdure.services.documents.office.ooxml import PICTURES
from perdure.services.documents.office.runs import Position, RunFormat, format_run
from perdure.services.documents.office.xlsx import HIDDEN_CELLS, parse_margin_lines
from perdure.services.documents.results import (
    build_password_error,
)

_POSITIONS = {1: Position.SUPERSCRIPT, 2: Position.SUBSCRIPT}
_MAX_LISTED_CELLS = 20
_EXCEL_97_VERSION = 80
_HIDDEN_SHEET_MASK = 0x3
_CHART_SHEET_TYPE = 2

# Record types.
_END = 0x000A
_HEADER = 0x0014
_FOOTER = 0x0015
_PASSWORD = 0x002F
_CONTINUE = 0x003C
_OBJECT = 0x005D
_SHEET = 0x0085
_OBJECT_TEXT = 0x01B6
_BEGIN = 0x0809

_COMMENT_OBJECT = 0x19
_SHAPE_OBJECTS = (0x00, 0x01, 0x02, 0x03, 0x04, 0x06, 0x09, 0x1E)
_OBJECT_NAMES = {0x05: "charts", 0x08: PICTURES, _COMMENT_OBJECT: "comments"}


def prepare_xls(data: bytes) -> PreparedDocument:
    """List the text cells, headers, footers and text boxes of an .xls file. The file is not edited."""
    document = PreparedDocument(data)
    file = olefile.OleFileIO(io.BytesIO(data))
    stream = file.openstream("Workbook" if file.exists("Workbook") else "Book").read()
    global_records = list(_iterate_records(stream, 0))
    if any(record_type == _PASSWORD for record_type, _ in global_records):
        raise build_password_error()
    try:
        # By default, xlrd prints its warnings to standard output.
        workbook = xlrd.open_workbook(file_contents=data, formatting_info=True, ragged_rows=True, logfile=io.StringIO())
    except (xlrd.XLRDError, xlrd.compdoc.CompDocError) as error:
        raise ValueError(error) from None
    fonts = [
        RunFormat(font.name, _POSITIONS.get(font.escapement, Position.BASELINE), is_struck=bool(font.struck_out))
        for font in workbook.font_list
    ]
    for sheet in workbook.sheets():
        if sheet.visibility:
            document.omissions.append(f"the hidden sheet {sheet.name!r}")
        else:
            document.sheet_names.append(sheet.name)
            _read_cells(sheet, fonts, document)
    if workbook.biff_version < _EXCEL_97_VERSION:
        return document

    for record_type, body in global_records:
        if record_type == _SHEET and not body[4] & _HIDDEN_SHEET_MASK:
            if body[5] == _CHART_SHEET_TYPE:
                document.omissions.append("charts")
            _read_objects(stream, int.from_bytes(body[:4], "little"), _decode_string(body[7:]), document)
    return document


def _read_cells(sheet: xlrd.sheet.Sheet, fonts: list[RunFormat], document: PreparedDocument) -> None:
    hidden_rows = {index for index, row in sheet.rowinfo_map.items() if row.hidden}
    hidden_columns = {index for index, column in sheet.colinfo_map.items() if column.hidden}
    if hidden_rows or hidden_columns:
        document.omissions.append(HIDDEN_CELLS)

    struck_cells = []
    for row_index in (index for index in range(sheet.nrows) if index not in hidden_rows):
        for column_index, cell in enumerate(sheet.row(row_index)):
            if column_index in hidden_columns or cell.value == "":
                continue
            font_index = sheet.book.xf_list[cell.xf_index].font_index
            if cell.ctype == xlrd.XL_CELL_TEXT:
                font_changes = sheet.rich_text_runlist_map.get((row_index, column_index), [])
                visible_text = "".join(
                    format_run(cell.value[start:end], fonts[run_font_index], [])
                    for (start, run_font_index), (end, _) in pairwise([(0, font_index), *font_changes, (None, 0)])
                )
                document.texts.append(
                    SourceText(cell.value, sheet.name, None if visible_text == cell.value else visible_text)
                )
            elif fonts[font_index].is_struck:
                struck_cells.append(f"{xlrd.cellname(row_index, column_index)} ({cell.value:g})")
    if struck_cells:
        suffix = " and more" if len(struck_cells) > _MAX_LISTED_CELLS else ""
        cell_list = ", ".join(struck_cells[:_MAX_LISTED_CELLS])
        document.omissions.append(f"the line that strikes out these cells of {sheet.name!r}: {cell_list}{suffix}")


def _read_objects(stream: bytes, offset: int, sheet_name: str, document: PreparedDocument) -> None:
    object_type = 0
    text_length = 0
    text = ""
    for record_type, body in _iterate_records(stream, offset):
        if record_type in (_HEADER, _FOOTER) and body:
            document.margin_lines += parse_margin_lines(_decode_string(body[2:]))
        elif record_type == _OBJECT:
            object_type = int.from_bytes(body[4:6], "little")
            if object_type not in _SHAPE_OBJECTS:
                document.omissions.append(_OBJECT_NAMES.get(object_type, "the state of form controls"))
        elif record_type == _OBJECT_TEXT and object_type != _COMMENT_OBJECT:
            text_length = int.from_bytes(body[10:12], "little")
            text = ""
        elif record_type == _CONTINUE and len(text) < text_length:
            text += _decode_string(body)
            if len(text) >= text_length:
                document.texts.append(SourceText("", sheet_name, text))


def _iterate_records(stream: bytes, offset: int) -> Iterator[tuple[int, bytes]]:
    """Yield the type and the body of each record of the substream at `offset`, and of the charts nested in it."""
    depth = 0
    while offset + 4 <= len(stream):
        record_type, length = struct.unpack_from("<HH", stream, offset)
        yield record_type, stream[offset + 4 : offset + 4 + length]
        offset += 4 + length
        depth += (record_type == _BEGIN) - (record_type == _END)
        if not depth:
            return


def _decode_string(data: bytes) -> str:
    """Decode characters that follow a flag for whether each has two bytes."""
    return data[1:].decode("utf-16-le" if data[0] & 1 else "latin-1", "replace")

"""Markdown formatting that all converters share: escaping, superscripts, subscripts and tables."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_SUPERSCRIPTS = dict(zip(" 0123456789+-\u2212=()n", " ⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾ⁿ", strict=True))
_SUBSCRIPTS = dict(zip(" 0123456789+-\u2212=()", " ₀₁₂₃₄₅₆₇₈₉₊₋₋₌₍₎", strict=True))
# Ordinal suffixes and reference marks have the same meaning on the baseline.
_POSITION_INDEPENDENT_TEXT = re.compile(r"\s*(st|nd|rd|th|[®™*†‡])?\s*")
_BLOCK_START = re.compile(r"^(\s*)(?=#|```|~~~|<|=+\s*$|-+\s*$)", re.MULTILINE)


class Cell(NamedTuple):
    """One position of a table's grid. A merged cell repeats its text in every position that it covers."""

    text: str
    is_merged: bool = False  # horizontally


type Row = Sequence[Cell]

EMPTY_CELL = Cell("")


def escape_block_syntax(text: str) -> str:
    """Escape each line that Markdown would parse as a heading, a code fence or an HTML block."""
    return _BLOCK_START.sub(r"\1\\", text)


def format_script(text: str, *, is_superscript: bool) -> str:
    """Format a superscript or a subscript, so that 10³ does not become 103.

    The result uses Unicode's script characters if all exist, and otherwise `^(text)` or `_(text)`.
    """
    if _POSITION_INDEPENDENT_TEXT.fullmatch(text):
        return text
    glyphs = _SUPERSCRIPTS if is_superscript else _SUBSCRIPTS
    if set(text) <= glyphs.keys():
        return "".join(glyphs[character] for character in text)
    return f"^({text})" if is_superscript else f"_({text})"


def format_table(rows: Sequence[Row], *, is_sheet: bool = False) -> str:
    """Format a grid as a Markdown table, and any title rows above its header as paragraphs.

    Args:
        rows: The grid.
        is_sheet: Whether the grid is a worksheet, which may contain several tables.
    """
    normalized_rows = [[Cell(" ".join(text.split()), is_merged) for text, is_merged in row] for row in rows]
    tables = _split_into_tables(normalized_rows) if is_sheet else [normalized_rows]
    return "\n\n".join(block for table in tables for block in _format_blocks(table))


def format_rows(rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table whose header is the first of `rows`."""
    header, *body = ([text.replace("|", "\\|") for text in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def _split_into_tables(rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
    """Split a worksheet at each gap that is followed by a header row."""
    start_index = 0
    previous_index = None  # of the previous row that is neither empty nor a title
    for index, row in enumerate(rows):
        if not _is_table_row(row):
            continue
        if previous_index is not None:
            gap_rows = rows[previous_index + 1 : index]
            if _is_table_gap(gap_rows, rows[start_index], row) and _is_header_for(row, rows[previous_index]):
                yield rows[start_index : previous_index + 1]
                start_index = previous_index + 1
        previous_index = index
    yield rows[start_index:]


def _is_table_gap(gap_rows: Sequence[Row], first_row: Row, next_row: Row) -> bool:
    """Return whether `gap_rows` can separate two tables. A single empty row does so only if the columns change."""
    if all(map(_list_filled_columns, gap_rows)):
        return False
    return len(gap_rows) > 1 or _list_filled_columns(next_row) != _list_filled_columns(first_row)


def _format_blocks(rows: Sequence[Row]) -> Iterator[str]:
    """Yield a paragraph for each title row, and then the table, without its empty rows and columns."""
    used_columns = sorted({column for row in rows for column in _list_filled_columns(row)})
    rows = [
        [row[column] if column < len(row) else EMPTY_CELL for column in used_columns]
        for row in rows
        if _list_filled_columns(row)
    ]
    if not rows:
        return

    header_index = next((index for index, row in enumerate(rows) if not _is_title(row)), 0)
    for title_row in rows[:header_index]:
        distinct_texts = dict.fromkeys(cell.text for cell in title_row)
        yield escape_block_syntax(" ".join(distinct_texts).strip())

    header: Row = rows[header_index]
    body = list(rows[header_index + 1 :])
    while len(body) > 1 and _can_extend_header(header, body[0]) and _is_header_for(body[0], body[-1]):
        header = _merge_header_rows(header, body.pop(0))
    yield format_rows([[cell.text for cell in row] for row in (header, *body)])


def _merge_header_rows(upper_row: Row, lower_row: Row) -> list[Cell]:
    header = []
    for upper_cell, lower_cell in zip(upper_row, lower_row, strict=True):
        distinct_texts = dict.fromkeys(filter(None, (upper_cell.text, lower_cell.text)))
        header.append(Cell(" ".join(distinct_texts), lower_cell.is_merged))
    return header


def _list_filled_columns(row: Row) -> list[int]:
    return [column for column, cell in enumerate(row) if cell.text]


def _is_table_row(row: Row) -> bool:
    return bool(_list_filled_columns(row)) and not _is_title(row)


def _is_title(row: Row) -> bool:
    """Return whether `row` has a single text, or a label and its value, such as "Exported: | 1 May"."""
    filled_columns = _list_filled_columns(row)
    if len(row) < 2 or not filled_columns:
        return False
    is_label = len(filled_columns) == 2 < len(row) and row[filled_columns[0]].text.endswith(":")
    is_one_merged_cell = row[0].is_merged and all(row[column] == row[0] for column in filled_columns)
    return is_label or is_one_merged_cell or filled_columns == [0]


def _can_extend_header(header: Row, next_row: Row) -> bool:
    """Return whether `header` has merged or empty cells that `next_row` could subdivide."""
    if not any(cell.is_merged for cell in header):
        return all(cell.text for cell in next_row) and not all(cell.text for cell in header[1:])
    return all(
        header_cell.is_merged or not header_cell.text or lower_cell.text in ("", header_cell.text)
        for header_cell, lower_cell in zip(header, next_row, strict=True)
    )


def _is_header_for(row: Row, data_row: Row) -> bool:
    """Return whether `row` has no numbers, and has text in a column in which `data_row` has a number."""
    labels_numbers = any(cell.text and _is_number(value.text) for cell, value in zip(row, data_row, strict=False))
    return labels_numbers and not any(_is_number(cell.text) for cell in row)


def _is_number(text: str) -> bool:
    return sum(map(str.isdigit, text)) > sum(map(str.isalpha, text))

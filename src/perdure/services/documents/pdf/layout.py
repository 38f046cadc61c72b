"""Arranges positioned text into lines and tables, and checks a converter's tables against those lines."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from statistics import median

from perdure.services.documents import markup

# These are in multiples of the font size.
_SAME_LINE_TOLERANCE = 0.5
_MIN_WORD_GAP = 0.15
_MIN_COLUMN_GAP = 0.9
_MIN_PARAGRAPH_GAP = 1.8
_MAX_TABLE_CELL_CHARS = 30  # columns whose median cell is longer are columns of prose
_NUMBER = re.compile(r"\W*\d[\d\W]*")
_INLINE_MARKUP = re.compile(r"[\s*~]")
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")


@dataclass(frozen=True)
class Fragment:
    """Text on one baseline. The coordinates are in points, with `baseline` growing upwards."""

    text: str
    left: float
    right: float
    baseline: float
    font_size: float
    is_struck: bool = False


type Line = list[Fragment]  # its cells, from left to right


def group_into_lines(fragments: Iterable[Fragment]) -> list[Line]:
    """Group `fragments` into lines from top to bottom, and join adjacent fragments into cells."""
    lines: list[Line] = []
    for fragment in sorted(fragments, key=lambda fragment: -fragment.baseline):
        if not fragment.text.strip():
            continue
        if lines and is_on_same_line(lines[-1][0], fragment):
            lines[-1].append(fragment)
        else:
            lines.append([fragment])
    return [_join_into_cells(line) for line in lines]


def is_on_same_line(fragment: Fragment, other_fragment: Fragment) -> bool:
    """Return whether the baselines of two fragments differ by at most half of the larger font size."""
    font_size = max(fragment.font_size, other_fragment.font_size)
    return abs(fragment.baseline - other_fragment.baseline) <= _SAME_LINE_TOLERANCE * font_size


def format_lines(lines: Sequence[Line]) -> str:
    """Return `lines` as Markdown, in which no two lines of a table are joined."""
    blocks = []
    for paragraph in _split_at_gaps(lines):
        for has_columns, group in groupby(paragraph, lambda line: len(line) > 1):
            block = list(group)
            if has_columns and len(block) > 1:
                blocks.append(_format_columns(block))
            else:
                blocks.append("\n".join("   ".join(cell.text for cell in line) for line in block))
    return "\n\n".join(blocks)


def has_split_cells(markdown: str, lines: Sequence[Line]) -> bool:
    """Return whether `markdown` has the pieces of a short cell at different positions, such as 10 and its exponent."""
    output = _NOT_ALPHANUMERIC.sub("", markdown)
    texts = (cell.text for line in lines for cell in line if len(cell.text) <= _MAX_TABLE_CELL_CHARS)
    return any(_NOT_ALPHANUMERIC.sub("", text) not in output for text in texts if not _RIGHT_TO_LEFT.search(text))


def has_merged_rows(markdown: str, lines: Sequence[Line], rule_count: int) -> bool:
    """Return whether `markdown` has two rows of a table on one line.

    Two lines may share a row if the table has borders, since its cells can wrap. Two numbers never share a cell.

    Args:
        markdown: The converter's text for a page.
        lines: The lines of that page.
        rule_count: The number of different heights at which the page has a horizontal border.
    """
    output_lines = [_INLINE_MARKUP.sub("", line) for line in markdown.splitlines()]
    has_borders = rule_count >= max(3, sum(line.startswith("|") for line in output_lines) - 1)
    for upper_line, lower_line in pairwise(lines):
        if len(upper_line) < 2 or _is_prose([upper_line, lower_line]):
            continue
        if not _has_stacked_numbers(upper_line, lower_line) and (has_borders or len(lower_line) < 2):
            continue
        cell_texts = [_INLINE_MARKUP.sub("", cell.text) for cell in (*upper_line, *lower_line)]
        for output_line in output_lines:
            has_both_lines = all(output_line.count(text) >= cell_texts.count(text) for text in cell_texts)
            if has_both_lines and len(output_line.replace("|", "")) >= sum(map(len, cell_texts)):
                return True
    return False


def _has_stacked_numbers(upper_line: Line, lower_line: Line) -> bool:
    return any(
        _NUMBER.fullmatch(upper_cell.text) and _NUMBER.fullmatch(lower_cell.text)
        for upper_cell in upper_line
        for lower_cell in lower_line
        if lower_cell.left < upper_cell.right and upper_cell.left < lower_cell.right
    )


def _join_into_cells(line: Line) -> Line:
    cells: Line = []
    for fragment in sorted(line, key=lambda fragment: fragment.left):
        if fragment.is_struck:
            fragment = replace(fragment, text=re.sub(r"\S(.*\S)?", r"~~\g<0>~~", fragment.text))
        gap = (fragment.left - cells[-1].right) / (fragment.font_size or 1) if cells else _MIN_COLUMN_GAP
        if gap >= _MIN_COLUMN_GAP:
            cells.append(fragment)
        else:
            separator = "" if abs(gap) < _MIN_WORD_GAP else " "
            texts = [cells[-1].text, fragment.text]
            text = separator.join(texts[::-1] if all(map(_RIGHT_TO_LEFT.search, texts)) else texts)
            cells[-1] = replace(cells[-1], text=text, right=max(cells[-1].right, fragment.right))
    return [replace(cell, text=" ".join(cell.text.split())) for cell in cells]


def _split_at_gaps(lines: Sequence[Line]) -> Iterator[Sequence[Line]]:
    start = 0
    for index, (upper_line, lower_line) in enumerate(pairwise(lines), 1):
        is_table = len(upper_line) > 1 and len(lower_line) > 1
        gap = (upper_line[0].baseline - lower_line[0].baseline) / (lower_line[0].font_size or 1)
        if gap > _MIN_PARAGRAPH_GAP * (2 if is_table else 1):
            yield lines[start:index]
            start = index
    yield lines[start:]


def _is_prose(lines: Sequence[Line]) -> bool:
    return median(len(cell.text) for line in lines for cell in line) > _MAX_TABLE_CELL_CHARS and not any(
        _NUMBER.fullmatch(cell.text) for line in lines for cell in line
    )


def _format_columns(lines: Sequence[Line]) -> str:
    column_ends: list[float] = []
    for cell in sorted((cell for line in lines for cell in line), key=lambda cell: cell.left):
        if column_ends and cell.left < column_ends[-1]:
            column_ends[-1] = max(column_ends[-1], cell.right)
        else:
            column_ends.append(cell.right)
    rows = []
    for line in lines:
        row = [""] * len(column_ends)
        for cell in line:
            column_index = next(index for index, end in enumerate(column_ends) if cell.right <= end)
            row[column_index] = f"{row[column_index]}   {cell.text}".strip()
        rows.append(row)
    if _is_prose(lines):
        return "\n\n".join("\n".join(filter(None, column)) for column in zip(*rows, strict=True))
    return markup.format_rows(rows)

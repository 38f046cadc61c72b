"""Parses a document's text into blocks, and chunks the blocks into passages.

A passage never spans two headings or two pages. A long block is split at the coarsest boundary that makes it fit.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, zip_longest

from markdown_it import MarkdownIt

from perdure.core.utils.text import count_bytes, make_preview
from perdure.services.documents.results import FileText

# Roughly the 256 tokens that small embedders read. Across scripts, bytes predict tokens better than characters do.
MAX_PASSAGE_BYTES = 1000
_MAX_HEADING_CHARS = 200
_MAX_LABEL_CHARS = 60  # of a column name or a row's first value, where it is repeated in each chunk

# In order of preference. If none of these makes a text fit, it is split between any two characters.
_SPLIT_BOUNDARIES = [
    re.compile(r"(?<=\n)(?=[-*+|] |\d{1,3}\. )"),  # before a list item or a table row
    re.compile(r"(?<=[.!?]\s)|(?<=[\u3002\uff01\uff1f])"),  # after a sentence
    re.compile(r"(?<=\n)"),  # after a line
    re.compile(r"(?<= )"),  # after a word
]
_FRONT_MATTER = re.compile(r"(?s)\s*---[ \t]*\n(\w[\w-]*:.{0,5000}?)\n---[ \t]*\n")
_TABLE_DELIMITER_ROW = re.compile(r"(?=.*\|)[ :|]*-[ :|-]*")
_CELL_SEPARATOR = re.compile(r"(?<!\\)\|")


@dataclass(frozen=True)
class Block:
    """A paragraph, list, table or passage, with the heading path or page number by which it is cited."""

    text: str
    heading: str | None = None
    page: int | None = None


def parse_blocks(file: FileText, *, plain: bool) -> Iterator[Block]:
    """Yield the file's top-level Markdown blocks, or its paragraphs if it is `plain` text or has pages.

    A page is cited by its number, so its headings stay in its text.
    """
    for page, text in file.parts:
        if page is None and not plain:
            yield from _parse_markdown(text)
        else:
            yield from (Block(paragraph, page=page) for paragraph in _split_paragraphs(text))


def chunk_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
    """Merge short blocks and split long ones, to yield passages of at most `MAX_PASSAGE_BYTES`."""
    for (heading, page), section in groupby(blocks, lambda block: (block.heading, block.page)):
        fragments = (f"{fragment.rstrip()}\n\n" for block in section for fragment in _split_block(block.text))
        for chunk in _merge_fragments(fragments, MAX_PASSAGE_BYTES):
            if chunk.strip():
                yield Block(chunk.strip("\n"), heading, page)


def _split_paragraphs(text: str) -> list[str]:
    stripped_text = "\n".join(line.rstrip() for line in text.split("\n"))
    return [paragraph.strip("\n") for paragraph in stripped_text.split("\n\n") if paragraph.strip()]


def _parse_markdown(text: str) -> Iterator[Block]:
    if front_matter := _FRONT_MATTER.match(text):
        yield Block(front_matter[1])
        text = text[front_matter.end() :]

    lines = [line.rstrip() for line in text.split("\n")]
    parser = MarkdownIt("commonmark", {"inline_definitions": True}).enable("table").disable("inline")
    tokens = parser.parse(text)
    headings = _HeadingStack()
    for index, token in enumerate(tokens):
        if token.level or not token.map:
            continue
        if token.type == "heading_open":
            yield from headings.push_heading(int(token.tag[1]), tokens[index + 1].content)
        elif block_text := "\n".join(lines[slice(*token.map)]).strip("\n"):
            yield headings.create_block(block_text)
    yield from headings.push_heading(0, "")  # flushes an empty last section


class _HeadingStack:
    """The headings that enclose the current position in a Markdown document."""

    def __init__(self) -> None:
        self._titles_by_level: dict[int, str] = {}
        self._is_section_empty = False

    def create_block(self, text: str) -> Block:
        """Return a block of `text` under the current heading path."""
        self._is_section_empty = False
        heading_path = " > ".join(filter(None, self._titles_by_level.values()))
        return Block(text, heading_path or None)

    def push_heading(self, level: int, title: str) -> Iterator[Block]:
        """Start a section, and yield any title that would otherwise be lost.

        That is the title of an empty section that ends here, and `title` itself if the heading path truncates it.
        """
        if self._is_section_empty:
            deepest_level = max(self._titles_by_level)
            if level <= deepest_level:
                yield self.create_block(self._titles_by_level[deepest_level])

        self._titles_by_level = {
            parent_level: parent_title
            for parent_level, parent_title in self._titles_by_level.items()
            if parent_level < level
        }
        self._titles_by_level[level] = make_preview(title, _MAX_HEADING_CHARS)
        self._is_section_empty = bool(title.strip())
        if len(title) > _MAX_HEADING_CHARS:
            yield self.create_block(title)


def _split_block(text: str) -> Iterable[str]:
    lines = text.split("\n")
    if count_bytes(text) > MAX_PASSAGE_BYTES and len(lines) > 2 and _TABLE_DELIMITER_ROW.fullmatch(lines[1]):
        return _split_table(lines[0], lines[2:])
    return _split_text(text, MAX_PASSAGE_BYTES)


def _split_table(header_row: str, rows: list[str]) -> Iterator[str]:
    """Split a long table into chunks that each repeat the header. A row that does not fit is split by `_split_row`."""
    column_names = _parse_cells(header_row)
    header = f"{header_row}\n|{'-|' * len(column_names)}\n"
    max_body_bytes = MAX_PASSAGE_BYTES - count_bytes(header)
    for are_short_rows, row_group in groupby(rows, lambda row: count_bytes(row) < max_body_bytes):
        if are_short_rows:
            for body in _merge_fragments((f"{row}\n" for row in row_group), max_body_bytes):
                yield header + body
        else:
            for row in row_group:
                yield from _split_row(column_names, _parse_cells(row))


def _split_row(column_names: list[str], values: list[str]) -> Iterator[str]:
    """Split a long row into `name: value` lines. Each chunk starts with the first value, which identifies the row."""
    fields = [
        (f"{make_preview(column_name, _MAX_LABEL_CHARS)}: ", value)
        for column_name, value in zip_longest(column_names, values, fillvalue="")
        if value
    ]
    if not fields:
        return

    first_label, first_value = fields[0]
    header = f"{first_label}{make_preview(first_value, _MAX_LABEL_CHARS)}\n"
    max_body_bytes = MAX_PASSAGE_BYTES - count_bytes(header)
    # The first field is omitted from the body only if the header has all of it, and another field remains.
    is_first_field_redundant = len(first_value) <= _MAX_LABEL_CHARS and len(fields) > 1
    body_fields = fields[1:] if is_first_field_redundant else fields
    lines = (
        f"{label}{fragment}\n"
        for label, value in body_fields
        for fragment in _split_text(value, max_body_bytes - count_bytes(label) - 1)
    )
    for body in _merge_fragments(lines, max_body_bytes):
        yield header + body


def _parse_cells(row: str) -> list[str]:
    return [cell.strip() for cell in _CELL_SEPARATOR.split(row.strip().removeprefix("|").removesuffix("|"))]


def _split_text(text: str, max_bytes: int, boundary_index: int = 0) -> Iterable[str]:
    """Split `text` recursively, starting with `_SPLIT_BOUNDARIES[boundary_index]`, until each chunk fits."""
    if count_bytes(text) <= max_bytes:
        return [text]
    if boundary_index == len(_SPLIT_BOUNDARIES):
        return _merge_fragments(text, max_bytes)  # each character is a fragment
    segments = _SPLIT_BOUNDARIES[boundary_index].split(text)
    fragments = (fragment for segment in segments for fragment in _split_text(segment, max_bytes, boundary_index + 1))
    return _merge_fragments(fragments, max_bytes)


def _merge_fragments(fragments: Iterable[str], max_bytes: int) -> Iterator[str]:
    """Concatenate consecutive fragments greedily into chunks of at most `max_bytes`."""
    chunk = ""
    chunk_bytes = 0
    for fragment in fragments:
        fragment_bytes = count_bytes(fragment)
        if chunk and chunk_bytes + fragment_bytes > max_bytes:
            yield chunk
            chunk = ""
            chunk_bytes = 0
        chunk += fragment
        chunk_bytes += fragment_bytes
    if chunk:
        yield chunk

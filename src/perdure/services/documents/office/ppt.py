"""Converts a PowerPoint 97-2003 file (MS-PPT). anydoc would join its slides, and lose its tables and fonts."""

import io
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product

import olefile

from perdure.services.documents import markup
from perdure.services.documents.office.ooxml import EMBEDDED_OBJECTS, PICTURES
from perdure.services.documents.office.pptx import SPEAKER_NOTES
from perdure.services.documents.office.runs import Position, RunFormat, format_run
from perdure.services.documents.results import (
    FileText,
    build_password_error,
)

# Record types.
_SLIDE_ATOM = 1007
_SLIDE_REFERENCE = 1011
_SLIDE_SHOW_INFO = 1017
_OBJECT_REFERENCE = 3009
_PLACEHOLDER = 3011
_OUTLINE_TEXT_REFERENCE = 3998
_TEXT_HEADER = 3999
_TEXT_CHARACTERS = 4000
_TEXT_STYLES = 4001
_TEXT_BYTES = 4008
_FONT = 4023
_STRING = 4026
_HEADERS_AND_FOOTERS = 4057
_SLIDE_LIST = 4080
_TAG_DATA = 5003
_COMMENT = 12000
_GROUP = 0xF003
_SHAPE = 0xF004
_SHAPE_PROPERTIES = 0xF00B
_TEXT_BOX = 0xF00D
_CHILD_ANCHOR = 0xF00F
_EXTRA_SHAPE_PROPERTIES = 0xF122

_SLIDES = 0  # the instances of a slide list
_MASTERS = 1
_NOTES = 2
_TITLE_TEXT_TYPES = (0, 6)
_NOTES_TEXT_TYPE = 2
_PICTURE_PROPERTY = 0x104
_WORD_ART_PROPERTY = 0x0C0
_TABLE_PROPERTY = 0x39F
_ENCRYPTED_TOKEN = 0xF3D1C4DF
_HIDDEN_SLIDE_FLAG = 0x4
_MASTER_SHAPES_FLAG = 0x1
_STRIKE_FLAG = 0x100
_TAB_STOPS_MASK = 0x100000
# The fields of a text format, in their order: the mask that says whether each is present, and its size.
_PARAGRAPH_FIELDS = (
    *((0xF, 2), (0x80, 2), (0x10, 2), (0x40, 2), (0x20, 4), (0x800, 2), (0x1000, 2), (0x2000, 2), (0x4000, 2)),
    *((0x100, 2), (0x400, 2), (0x8000, 2), (_TAB_STOPS_MASK, 2), (0x10000, 2), (0xE0000, 2), (0x200000, 2)),
)
_CHARACTER_FIELDS = {
    "style": (0xFFFF, 2),
    "font": (0x10000, 2),
    "asian_font": (0x200000, 2),
    "ansi_font": (0x400000, 2),
    "symbol_font": (0x800000, 2),
    "size": (0x20000, 2),
    "colour": (0x40000, 4),
    "position": (0x80000, 2),
}


@dataclass(frozen=True)
class _Record:
    """A record of the stream "PowerPoint Document". The body of a container is a sequence of records."""

    type: int
    instance: int
    is_container: bool
    body: memoryview

    def list_children(self) -> list[_Record]:
        children = []
        offset = 0
        while self.is_container and offset + 8 <= len(self.body):
            children.append(_parse_record(self.body, offset))
            offset += 8 + len(children[-1].body)
        return children

    def find_descendants(self, record_type: int) -> Iterator[_Record]:
        """Yield the outermost descendants of this type."""
        for child in self.list_children():
            if child.type == record_type:
                yield child
            else:
                yield from child.find_descendants(record_type)

    def read_integer(self, offset: int, byte_count: int = 4) -> int:
        return int.from_bytes(self.body[offset : offset + byte_count], "little")


type _TextRecords = dict[int, _Record]  # the header, the characters and the styles of one text, by type


@dataclass(frozen=True)
class _Page:
    """A slide, a master or a page of notes."""

    record: _Record
    outline_texts: list[_TextRecords]  # the texts of its placeholders, which are stored separately


def convert_ppt(data: bytes) -> FileText:
    """Convert a .ppt or .pps file to Markdown, with a heading for each slide."""
    return _Presentation(olefile.OleFileIO(io.BytesIO(data))).convert_slides()


class _Presentation:
    def __init__(self, file: olefile.OleFileIO[str]) -> None:
        token, edit_offset = struct.unpack_from("<II", file.openstream("Current User").read(), 12)
        if token == _ENCRYPTED_TOKEN:
            raise build_password_error()
        self._stream = memoryview(file.openstream("PowerPoint Document").read())
        self._offsets = _read_object_offsets(self._stream, edit_offset)
        document_id = _parse_record(self._stream, edit_offset).read_integer(16)
        self._document = _parse_record(self._stream, self._offsets[document_id])
        self._fonts = {font.instance: _decode_string(font.body[:64]) for font in self._document.find_descendants(_FONT)}
        self._omissions: list[str] = []

    def convert_slides(self) -> FileText:
        """Return the text of the headers, the footers and the masters in use, followed by that of each slide."""
        unread_masters = self._read_pages(_MASTERS)
        margin_lines = _list_margin_lines(self._document)
        blocks = []
        for slide_number, slide in enumerate(self._read_pages(_SLIDES).values(), 1):
            if _is_hidden_slide(slide):
                self._omissions.append(f"the hidden slide {slide_number}")
                continue
            if any(slide.record.find_descendants(_COMMENT)):
                self._omissions.append("comments")

            margin_lines += _list_margin_lines(slide.record)
            for master_id in _list_visible_master_ids(slide):
                if master := unread_masters.pop(master_id, None):
                    margin_lines += self._convert_shapes(master.record, master, with_placeholders=False)

            slide_blocks = self._convert_shapes(slide.record, slide)
            slide_blocks.sort(key=lambda block: not block.startswith("## "))  # titles first
            if slide_blocks:
                blocks += [f"# Slide {slide_number}", *slide_blocks]

        if self._has_speaker_notes():
            self._omissions.append(SPEAKER_NOTES)
        return FileText([(None, "\n\n".join(filter(None, [*dict.fromkeys(margin_lines), *blocks])))], self._omissions)

    def _has_speaker_notes(self) -> bool:
        for notes_page in self._read_pages(_NOTES).values():
            for text_box in notes_page.record.find_descendants(_TEXT_BOX):
                records = _get_text_records(text_box, notes_page)
                if _get_text_type(records) == _NOTES_TEXT_TYPE and self._format_text(records).strip():
                    return True
        return False

    def _read_pages(self, instance: int) -> dict[int, _Page]:
        """Return the pages of one slide list by id, in their order."""
        pages = {}
        texts: list[_TextRecords] = []
        for slide_list in self._document.find_descendants(_SLIDE_LIST):
            if slide_list.instance != instance:
                continue
            for child in slide_list.list_children():
                if child.type == _SLIDE_REFERENCE:
                    texts = []
                    record = _parse_record(self._stream, self._offsets[child.read_integer(0)])
                    pages[child.read_integer(12)] = _Page(record, texts)
                elif child.type == _TEXT_HEADER:
                    texts.append({_TEXT_HEADER: child})
                elif texts:
                    texts[-1][child.type] = child
        return pages

    def _convert_shapes(self, parent: _Record, page: _Page, *, with_placeholders: bool = True) -> list[str]:
        blocks = []
        for child in parent.list_children():
            if child.type == _GROUP and _TABLE_PROPERTY in _read_shape_properties(child.list_children()[0]):
                blocks.append(self._convert_table(child, page))
            elif child.type != _SHAPE:
                blocks += self._convert_shapes(child, page, with_placeholders=with_placeholders)
            elif with_placeholders or not any(child.find_descendants(_PLACEHOLDER)):
                blocks.append(self._convert_shape(child, page))
        return [block for block in blocks if block.strip()]

    def _convert_shape(self, shape: _Record, page: _Page) -> str:
        properties = _read_shape_properties(shape)
        if any(shape.find_descendants(_OBJECT_REFERENCE)):
            self._omissions.append(f"charts or {EMBEDDED_OBJECTS}")
        elif _PICTURE_PROPERTY in properties:
            self._omissions.append(PICTURES)
        for text_box in shape.find_descendants(_TEXT_BOX):
            records = _get_text_records(text_box, page)
            text = self._format_text(records).strip()
            if text == "*":  # a placeholder for the slide number, the date or the footer
                return ""
            is_title = text and _get_text_type(records) in _TITLE_TEXT_TYPES
            return f"## {' '.join(text.split())}" if is_title else markup.escape_block_syntax(text)
        return markup.escape_block_syntax(_decode_string(properties.get(_WORD_ART_PROPERTY, b"")))

    def _convert_table(self, group: _Record, page: _Page) -> str:
        """Return a table, which is stored as a group of shapes: one for each cell and one for each border."""
        cells = []
        for shape in group.list_children()[1:]:
            for anchor in shape.find_descendants(_CHILD_ANCHOR):
                left, top, right, bottom = struct.unpack("<4i", anchor.body)
                if left < right and top < bottom:
                    cells.append((left, top, right, bottom, self._convert_shape(shape, page)))
        column_starts = sorted({cell[0] for cell in cells})
        row_starts = sorted({cell[1] for cell in cells})
        grid: dict[tuple[int, int], markup.Cell] = defaultdict(lambda: markup.EMPTY_CELL)
        for left, top, right, bottom, text in cells:
            columns = [start for start in column_starts if left <= start < right - 1]
            rows = [start for start in row_starts if top <= start < bottom - 1]
            if text:
                grid |= dict.fromkeys(product(rows, columns), markup.Cell(text, is_merged=len(columns) > 1))
        return markup.format_table([[grid[top, left] for left in column_starts] for top in row_starts])

    def _format_text(self, records: _TextRecords) -> str:
        if _TEXT_BYTES in records:
            code_units = bytes(records[_TEXT_BYTES].body).decode("latin-1").encode("utf-16-le")
        else:
            code_units = bytes(records[_TEXT_CHARACTERS].body) if _TEXT_CHARACTERS in records else b""
        styles = records[_TEXT_STYLES].body if _TEXT_STYLES in records else b""
        pieces = []
        formats = [(0, {}), *_iterate_character_formats(bytes(styles), len(code_units) // 2), (len(code_units), {})]
        for (start, fields), (end, _) in pairwise(formats):
            text = code_units[2 * start : 2 * end].decode("utf-16-le", "replace")
            has_symbols = "symbol_font" in fields and any("\uf020" <= character <= "\uf0ff" for character in text)
            run_format = RunFormat(
                self._fonts.get(fields.get("symbol_font" if has_symbols else "font", -1)),
                Position.from_offset(fields.get("position", 0)),
                is_struck=bool(fields.get("style", 0) & _STRIKE_FLAG),
            )
            pieces.append(format_run(text, run_format, self._omissions))
        return "".join(pieces).replace("\r", "\n").replace("\x0b", "\n")


def _is_hidden_slide(slide: _Page) -> bool:
    return any(
        record.read_integer(10, 2) & _HIDDEN_SLIDE_FLAG for record in slide.record.find_descendants(_SLIDE_SHOW_INFO)
    )


def _list_visible_master_ids(slide: _Page) -> list[int]:
    """Return the id of the slide's master, if the slide displays the master's shapes."""
    atoms = slide.record.find_descendants(_SLIDE_ATOM)
    return [atom.read_integer(12) for atom in atoms if atom.read_integer(20, 2) & _MASTER_SHAPES_FLAG]


def _parse_record(stream: memoryview, offset: int) -> _Record:
    options, record_type, length = struct.unpack_from("<HHI", stream, offset)
    is_container = options & 0xF == 0xF or record_type in (_TAG_DATA, _TEXT_BOX)
    return _Record(record_type, options >> 4, is_container, stream[offset + 8 : offset + 8 + length])


def _read_object_offsets(stream: memoryview, edit_offset: int) -> dict[int, int]:
    """Return the offset of each object's newest version, by id. A file also keeps the objects of earlier saves."""
    offsets: dict[int, int] = {}
    while edit_offset:
        edit = _parse_record(stream, edit_offset)
        directory = _parse_record(stream, edit.read_integer(12))
        values = (value for (value,) in struct.iter_unpack("<I", directory.body))
        for header in values:
            first_id = header & 0xFFFFF
            for object_id in range(first_id, first_id + (header >> 20)):
                offsets.setdefault(object_id, next(values, 0))
        edit_offset = edit.read_integer(8) if edit.read_integer(8) < edit_offset else 0
    return offsets


def _read_shape_properties(shape: _Record) -> dict[int, bytes]:
    """Return a shape's properties by id. The value is empty unless the property has variable-length data."""
    properties = {}
    for table in shape.list_children():
        if table.type in (_SHAPE_PROPERTIES, _EXTRA_SHAPE_PROPERTIES):
            offset = 6 * table.instance
            for flagged_id, value in struct.iter_unpack("<HI", table.body[:offset]):
                length = value if flagged_id & 0x8000 else 0
                properties[flagged_id & 0x3FFF] = bytes(table.body[offset : offset + length])
                offset += length
    return properties


def _get_text_records(text_box: _Record, page: _Page) -> _TextRecords:
    records = {child.type: child for child in text_box.list_children()}
    reference = records.get(_OUTLINE_TEXT_REFERENCE)
    return page.outline_texts[reference.read_integer(0)] if reference else records


def _get_text_type(records: _TextRecords) -> int | None:
    return records[_TEXT_HEADER].read_integer(0) if _TEXT_HEADER in records else None


def _iterate_character_formats(styles: bytes, character_count: int) -> Iterator[tuple[int, dict[str, int]]]:
    """Yield the first character's index and the fields of each run."""
    stream = io.BytesIO(styles)

    def read_integer(byte_count: int) -> int:
        return int.from_bytes(stream.read(byte_count), "little", signed=True)

    index = 0
    while index <= character_count and stream.tell() < len(styles):  # the paragraphs' formats come first
        index += read_integer(4)
        read_integer(2)
        masks = read_integer(4)
        for mask, byte_count in _PARAGRAPH_FIELDS:
            value = read_integer(byte_count) if masks & mask else 0
            stream.read(4 * value if mask == _TAB_STOPS_MASK else 0)
    index = 0
    while index < character_count and stream.tell() < len(styles):
        length = read_integer(4)
        masks = read_integer(4)
        yield index, {name: read_integer(size) for name, (mask, size) in _CHARACTER_FIELDS.items() if masks & mask}
        index += length


def _list_margin_lines(parent: _Record) -> list[str]:
    # The instance 4 is for the pages of notes.
    containers = [container for container in parent.find_descendants(_HEADERS_AND_FOOTERS) if container.instance != 4]
    return [
        markup.escape_block_syntax(_decode_string(text.body))
        for container in containers
        for text in container.find_descendants(_STRING)
    ]


def _decode_string(data: bytes | memoryview) -> str:
    return bytes(data).decode("utf-16-le", "replace").partition("\0")[0]

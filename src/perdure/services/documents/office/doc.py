"""Reads the text and the character formats of a Word 97-2003 file (MS-DOC).

anydoc extracts the structure, but ignores fonts, hidden text, form fields, headers and text boxes. This module
therefore lists each paragraph twice: as anydoc extracts it, and as Word displays it.
"""

import io
import re
import struct
from bisect import bisect_right
from collections.abc import Iterator
from ctypes import c_int16
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import olefile

from perdure.services.documents.office import runs
from perdure.services.documents.office.loss_check import PreparedDocument, SourceText
from perdure.services.documents.results import (
    UnreadableFileError,
    build_password_error,
)

# Offsets in the File Information Block, at the start of the stream WordDocument.
_FIB_VERSION = 0x02
_FIB_FLAGS = 0x0A
_FIB_STORY_LENGTHS = 0x4C
_FIB_STYLES = 0xA2
_FIB_CHARACTER_FORMATS = 0xFA
_FIB_PARAGRAPH_FORMATS = 0x102
_FIB_FONTS = 0x112
_FIB_PIECES = 0x1A2
_WORD_97_VERSION = 0xC0
_ENCRYPTED_FLAG = 0x0100
_SECOND_TABLE_FLAG = 0x0200
_COMPRESSED_PIECE_FLAG = 0x40000000
_PAGE_BYTES = 512
_STORIES = ("body", "footnotes", "margins", "unused", "comments", "endnotes", "text boxes", "margins")

# The codes of character properties ("sprms").
_DELETED = 0x0800
_STRIKE = 0x0837
_HIDDEN = 0x083C
_POSITION = 0x2A48
_DOUBLE_STRIKE = 0x2A53
_VERTICAL_OFFSET = 0x4845
_STYLE = 0x4A30
_FONT = 0x4A4F
_DATA_OFFSET = 0x6A03
_SYMBOL = 0x6A09
_OPERAND_BYTES = (1, 1, 2, 4, 2, 2, None, 3)  # by the code's top three bits; None is for a length prefix
_POSITIONS = {1: runs.Position.SUPERSCRIPT, 2: runs.Position.SUBSCRIPT}
_TOGGLES = (_STRIKE, _HIDDEN)
_RELATIVE_TOGGLE_FLAG = 0x80  # the lowest bit then says whether to invert the inherited value
_PARAGRAPH_STYLE_TYPE = 1
_CHARACTER_STYLE_TYPE = 2
_MAX_STYLE_DEPTH = 12
_PARAGRAPH_ENTRY_BYTES = 13

_FIELD_BEGIN = "\x13"
_FIELD_SEPARATOR = "\x14"
_FIELD_END = "\x15"
_PARAGRAPH_ENDS = ("\r", "\x07", "\x0c")
_OBJECT_ANCHORS = ("\x01", "\x08")
_SEGMENT = re.compile(r"[^\x00-\x08\x0c-\x1d]+|.", re.DOTALL)
_DEFAULT_RESULT = 25  # in a form field, this selects its default value

type _Properties = dict[int, int]


@dataclass(frozen=True)
class _Segment:
    """A control character, or text that has the same properties throughout."""

    text: str
    properties: _Properties
    offset: int  # in the stream WordDocument


@dataclass(frozen=True)
class _Style:
    """The character properties that a paragraph style or a character style adds to its base style."""

    base_index: int
    properties: _Properties


@dataclass
class _Field:
    """A field whose end marker has not been read yet."""

    segments: list[_Segment] = field(default_factory=list)  # its markers and its instruction
    is_in_result: bool = False
    has_result: bool = False


def prepare_doc(data: bytes) -> PreparedDocument:
    """List the paragraphs and headers of a .doc file, and edit its computed fields for anydoc."""
    buffer = io.BytesIO(data)
    file = olefile.OleFileIO(buffer, write_mode=True)
    reader = _WordReader(file)
    reader.read_stories()
    if reader.edited_stream != reader.stream:
        file.write_stream("WordDocument", bytes(reader.edited_stream))
    reader.document.data = buffer.getvalue()
    return reader.document


class _WordReader:
    def __init__(self, file: olefile.OleFileIO[str]) -> None:
        self.document = PreparedDocument(b"")
        self.stream = file.openstream("WordDocument").read()
        self.edited_stream = bytearray(self.stream)
        if _read_integer(self.stream, _FIB_VERSION, 2) < _WORD_97_VERSION:
            raise UnreadableFileError(
                "is in the format of Word 95 or earlier, which cannot be read", "save it as .docx"
            )
        flags = _read_integer(self.stream, _FIB_FLAGS, 2)
        if flags & _ENCRYPTED_FLAG:
            raise build_password_error()
        self._table = file.openstream("1Table" if flags & _SECOND_TABLE_FLAG else "0Table").read()
        self._form_data = file.openstream("Data").read() if file.exists("Data") else b""
        self._fonts = dict(enumerate(self._iterate_font_names()))
        self._styles = dict(self._iterate_styles())
        self._paragraph_styles = sorted(self._iterate_paragraph_styles())
        self._formats = sorted(self._iterate_formats(), key=lambda entry: entry[0])

    def read_stories(self) -> None:
        lengths = struct.unpack_from(f"<{len(_STORIES)}I", self.stream, _FIB_STORY_LENGTHS)
        for story, (start, end) in zip(_STORIES, pairwise([0, *accumulate(lengths)]), strict=True):
            if story == "comments":
                if end > start:
                    self.document.omissions.append("comments")
                continue
            for stored_text, visible_text in self._iterate_paragraphs(start, end):
                if story == "margins":
                    self.document.margin_lines.append(visible_text)
                else:
                    self.document.texts.append(
                        SourceText(stored_text, visible_text=None if visible_text == stored_text else visible_text)
                    )

    def _iterate_paragraphs(self, start: int, end: int) -> Iterator[tuple[str, str]]:
        """Yield each paragraph between two character positions, as anydoc extracts it and as Word displays it."""
        stored_text = ""
        visible_text = ""
        open_fields: list[_Field] = []
        for segment in self._iterate_segments(start, end):
            if segment.text == _FIELD_BEGIN:
                open_fields.append(_Field([segment]))
            elif segment.text == _FIELD_END and open_fields:
                closed_field = open_fields.pop()
                closed_field.segments.append(segment)
                is_computed = not closed_field.has_result and all(parent.is_in_result for parent in open_fields)
                result = self._format_field(closed_field) if is_computed else ""
                if result:
                    stored_text += self._convert_field_to_text(closed_field)
                    visible_text += runs.format_run(
                        result, self._build_format(segment.properties), self.document.omissions
                    )
            elif not all(open_field.is_in_result for open_field in open_fields):
                open_fields[-1].segments.append(segment)
                open_fields[-1].is_in_result |= segment.text == _FIELD_SEPARATOR
            elif segment.text in _PARAGRAPH_ENDS:
                yield stored_text, visible_text
                stored_text = ""
                visible_text = ""
            elif segment.text in _OBJECT_ANCHORS:
                self.document.omissions.append("pictures, drawings or embedded objects")
            elif len(segment.text) > 1 or segment.text >= "\x1e" or segment.text.isspace():
                for open_field in open_fields:
                    open_field.has_result = True
                text = segment.text.replace("\x1e", "-").replace("\x1f", "").replace("\x0b", "\n")
                stored_text += text
                visible_text += self._format_text(text, segment.properties)
        yield stored_text, visible_text

    def _format_text(self, text: str, properties: _Properties) -> str:
        run_format = self._build_format(properties)
        if symbol := properties.get(_SYMBOL):
            text = runs.format_symbol(symbol >> 16, self._fonts.get(symbol & 0xFFFF, "")) * len(text)
        else:
            run_format = replace(run_format, font=self._fonts.get(properties.get(_FONT, -1)))
        return runs.format_run(text, run_format, self.document.omissions)

    def _build_format(self, properties: _Properties) -> runs.RunFormat:
        return runs.RunFormat(
            position=_POSITIONS.get(properties.get(_POSITION, 0), runs.Position.BASELINE),
            raised_half_points=c_int16(properties.get(_VERTICAL_OFFSET, 0)).value,
            is_hidden=bool(properties.get(_HIDDEN, 0) & 1),
            is_deleted=bool(properties.get(_DELETED, 0) & 1),
            is_struck=bool((properties.get(_STRIKE, 0) | properties.get(_DOUBLE_STRIKE, 0)) & 1),
        )

    def _format_field(self, word_field: _Field) -> str:
        instruction = "".join(segment.text for segment in word_field.segments if segment.text[0] >= " ")
        anchors = [segment for segment in word_field.segments if segment.text == "\x01"]
        if anchors and instruction.strip() in ("FORMCHECKBOX", "FORMDROPDOWN"):
            form_data = self._form_data[anchors[0].properties.get(_DATA_OFFSET, 0) :]
            return runs.format_field(instruction, *_parse_form_data(form_data, "DROPDOWN" in instruction))
        return runs.format_field(instruction)

    def _convert_field_to_text(self, word_field: _Field) -> str:
        """Blank a field's markers, so that anydoc extracts its instruction as text, and return that text."""
        for segment in word_field.segments:
            if segment.text[0] < " ":
                self.edited_stream[segment.offset] = ord(" ")
        return "".join(segment.text for segment in word_field.segments)

    def _iterate_segments(self, start: int, end: int) -> Iterator[_Segment]:
        for offset, end_offset, character_bytes in self._iterate_pieces(start, end):
            while offset < end_offset:
                index = bisect_right(self._formats, offset, key=lambda entry: entry[0])
                run_end, properties = self._formats[index] if index < len(self._formats) else (end_offset, {})
                index = bisect_right(self._paragraph_styles, offset, key=lambda entry: entry[0])
                has_style = index < len(self._paragraph_styles)
                paragraph_end, style_index = self._paragraph_styles[index] if has_style else (end_offset, 0)
                properties = self._apply_styles(style_index, properties)
                run_end = min(run_end, paragraph_end, end_offset)
                text = self.stream[offset:run_end].decode("utf-16-le" if character_bytes == 2 else "cp1252", "replace")
                for segment in _SEGMENT.findall(text):
                    yield _Segment(segment, properties, offset)
                    offset += len(segment.encode("utf-16-le")) // 2 * character_bytes
                offset = run_end

    def _apply_styles(self, paragraph_style_index: int, run_properties: _Properties) -> _Properties:
        """Return a run's properties, merged over those of its character style and of its paragraph's style."""
        layers = [run_properties]
        for style_index in (run_properties.get(_STYLE, -1), paragraph_style_index):
            style = self._styles.get(style_index)
            for _ in range(_MAX_STYLE_DEPTH):
                if style is None:
                    break
                layers.append(style.properties)
                style = self._styles.get(style.base_index)

        properties: _Properties = {}
        for layer in reversed(layers):
            for code, value in layer.items():
                is_relative = code in _TOGGLES and value & _RELATIVE_TOGGLE_FLAG
                properties[code] = (properties.get(code, 0) ^ value) & 1 if is_relative else value
        return properties

    def _iterate_pieces(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Yield the start offset, the end offset and the bytes per character of the text between two positions."""
        data = self._get_table_entry(_FIB_PIECES)
        while data[0] == 1:  # formats of a fast save, before the piece table
            data = data[3 + _read_integer(data, 1, 2) :]
        piece_count = (_read_integer(data, 1, 4) - 4) // 12
        positions = struct.unpack_from(f"<{piece_count + 1}I", data, 5)
        for index, (piece_start, piece_end) in enumerate(pairwise(positions)):
            offset = _read_integer(data, 5 + 4 * len(positions) + 8 * index + 2, 4)
            character_bytes = 1 if offset & _COMPRESSED_PIECE_FLAG else 2
            offset = (offset ^ _COMPRESSED_PIECE_FLAG) // 2 if character_bytes == 1 else offset
            start_index = max(start, piece_start) - piece_start
            end_index = min(end, piece_end) - piece_start
            yield offset + start_index * character_bytes, offset + end_index * character_bytes, character_bytes

    def _iterate_formats(self) -> Iterator[tuple[int, _Properties]]:
        """Yield the end offset and the properties of each run."""
        for page in self._iterate_format_pages(_FIB_CHARACTER_FORMATS):
            run_count = page[-1]
            for index, end_offset in enumerate(struct.unpack_from(f"<{run_count}I", page, 4)):
                start = page[4 * (run_count + 1) + index] * 2
                yield end_offset, _parse_properties(page[start + 1 : start + 1 + page[start]]) if start else {}

    def _iterate_paragraph_styles(self) -> Iterator[tuple[int, int]]:
        """Yield the end offset and the style index of each paragraph."""
        for page in self._iterate_format_pages(_FIB_PARAGRAPH_FORMATS):
            paragraph_count = page[-1]
            for index, end_offset in enumerate(struct.unpack_from(f"<{paragraph_count}I", page, 4)):
                start = page[4 * (paragraph_count + 1) + _PARAGRAPH_ENTRY_BYTES * index] * 2
                length_bytes = 1 if page[start] else 2
                yield end_offset, _read_integer(page, start + length_bytes, 2) if start else 0

    def _iterate_format_pages(self, fib_offset: int) -> Iterator[bytes]:
        data = self._get_table_entry(fib_offset)
        page_count = (len(data) - 4) // 8
        for page_number in struct.unpack_from(f"<{page_count}I", data, 4 * (page_count + 1)):
            yield self.stream[page_number * _PAGE_BYTES : (page_number + 1) * _PAGE_BYTES]

    def _iterate_font_names(self) -> Iterator[str]:
        data = self._get_table_entry(_FIB_FONTS)[4:]
        while data:
            yield data[40 : data[0] + 1].decode("utf-16-le", "replace").partition("\0")[0]
            data = data[data[0] + 1 :]

    def _iterate_styles(self) -> Iterator[tuple[int, _Style]]:
        data = self._get_table_entry(_FIB_STYLES)
        name_offset = _read_integer(data, 4, 2)
        offset = 2 + _read_integer(data, 0, 2)
        for index in range(_read_integer(data, 2, 2)):
            style = data[offset + 2 : offset + 2 + _read_integer(data, offset, 2)]
            offset += 2 + len(style)
            base_index, style_type = divmod(_read_integer(style, 2, 2), 16)
            start = name_offset + 2 * _read_integer(style, name_offset, 2) + 4
            if style_type == _PARAGRAPH_STYLE_TYPE:  # its paragraph properties come first, padded to an even length
                length = _read_integer(style, start, 2)
                start += 2 + length + length % 2
            if style_type in (_PARAGRAPH_STYLE_TYPE, _CHARACTER_STYLE_TYPE):
                properties = _parse_properties(style[start + 2 : start + 2 + _read_integer(style, start, 2)])
                yield index, _Style(base_index, properties)

    def _get_table_entry(self, fib_offset: int) -> bytes:
        offset, length = struct.unpack_from("<II", self.stream, fib_offset)
        return self._table[offset : offset + length]


def _parse_properties(data: bytes) -> _Properties:
    properties = {}
    offset = 0
    while offset + 2 < len(data):
        code = _read_integer(data, offset, 2)
        length = _OPERAND_BYTES[code >> 13] or data[offset + 2] + 1
        properties[code] = _read_integer(data, offset + 2, length)
        offset += 2 + length
    return properties


def _parse_form_data(data: bytes, is_drop_down: bool) -> tuple[int, list[str]]:
    """Return the selected index and the options of a checkbox or a drop-down list (the structure FFData)."""
    stream = io.BytesIO(data[_read_integer(data, 4, 2) + 4 :])

    def read_integer() -> int:
        return int.from_bytes(stream.read(2), "little")

    def read_string(terminator_bytes: int = 2) -> str:
        text = stream.read(2 * read_integer()).decode("utf-16-le", "replace")
        stream.read(terminator_bytes)
        return text

    result = (read_integer() >> 2) & 0x1F
    stream.read(4)  # the maximum length and the size
    read_string()  # the name
    default_result = read_integer()
    for _ in range(5):  # the format, two help texts and two macros
        read_string()
    stream.read(2)
    option_count = read_integer() if is_drop_down else 0
    stream.read(2)
    return default_result if result == _DEFAULT_RESULT else result, [read_string(0) for _ in range(option_count)]


def _read_integer(data: bytes, offset: int, byte_count: int) -> int:
    return int.from_bytes(data[offset : offset + byte_count], "little")

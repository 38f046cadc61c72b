"""Preprocesses an RTF file so that it contains exactly the displayed text, and lists that text for the loss check."""

import codecs
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from perdure.core.utils.text import replace_surrogates
from perdure.services.documents.office import runs
from perdure.services.documents.office.loss_check import PreparedDocument, SourceText
from perdure.services.documents.office.ooxml import EMBEDDED_OBJECTS, PICTURES

_TOKEN = re.compile(rb"\\([a-zA-Z]+)(-?\d{1,10})? ?|\\'([\da-fA-F]{2})|\\(.)|[{}]|[^\\{}]+|\\", re.DOTALL)


class _Destination(Enum):
    """The role of the text in a group."""

    BODY = auto()
    MARGIN = auto()
    FONT_NAME = auto()
    STYLE = auto()
    INSTRUCTION = auto()
    OPTION = auto()
    SHAPE = auto()  # its own text is not shown, but that of a text box within it is
    IGNORED = auto()


_DESTINATIONS = {
    **dict.fromkeys(("footnote", "shptxt", "dptxbxtext"), _Destination.BODY),
    **{f"{name}{pages}": _Destination.MARGIN for name in ("header", "footer") for pages in ("", "l", "r", "f")},
    **dict.fromkeys(("shpinst", "do", "formfield", "shppict", "nesttableprops"), _Destination.SHAPE),
    **dict.fromkeys(("colortbl", "info", "pict", "listtext", "pntext", "sp"), _Destination.IGNORED),
    **dict.fromkeys(("shprslt", "nonshppict", "nonesttables", "mmath", "xe", "tc", "txe"), _Destination.IGNORED),
    **dict.fromkeys(("pntxta", "pntxtb", "listtable", "listoverridetable", "revtbl"), _Destination.IGNORED),
    "fonttbl": _Destination.FONT_NAME,
    "stylesheet": _Destination.STYLE,
    "fldinst": _Destination.INSTRUCTION,
    "ffl": _Destination.OPTION,
}
_OMISSIONS = {"annotation": "comments", "pict": PICTURES, "object": EMBEDDED_OBJECTS}
_CHARACTERS = {
    "emdash": "\u2014",
    "endash": "\u2013",
    "bullet": "\u2022",
    "tab": "\t",
    "line": "\n",
    "~": "\xa0",
    "lquote": "\u2018",
    "rquote": "\u2019",
    "ldblquote": "\u201c",
    "rdblquote": "\u201d",
    "_": runs.NON_BREAKING_HYPHEN,
    "\\": "\\",
    "{": "{",
    "}": "}",
}
_PARAGRAPH_ENDS = ("par", "cell", "nestcell", "sect", "page", "\n", "\r")
_POSITIONS = {"super": runs.Position.SUPERSCRIPT, "sub": runs.Position.SUBSCRIPT, "nosupersub": runs.Position.BASELINE}
_CODE_PAGES_BY_CHARSET = {
    128: 932,
    129: 949,
    134: 936,
    136: 950,
    161: 1253,
    162: 1254,
    163: 1258,
    177: 1255,
    178: 1256,
    186: 1257,
    204: 1251,
    222: 874,
    238: 1250,
    2: 1252,
}
_DEFAULT_RESULT = 25  # in \ffres, this selects \ffdefres


@dataclass
class _Field:
    instruction: str = ""
    options: list[str] = field(default_factory=list)
    results: dict[str, int] = field(default_factory=dict)
    has_result: bool = False


@dataclass
class _Group:
    """The state that a group inherits from its parent."""

    destination: _Destination = _Destination.BODY
    run_format: runs.RunFormat = field(default_factory=runs.RunFormat)
    font_number: int = 0
    style_number: int = 0  # the style that a group in the style sheet defines
    fallback_length: int = 1  # the number of characters after \uN that are its fallback for old readers
    paragraph: list[str] = field(default_factory=list)
    current_field: _Field | None = None


def prepare_rtf(data: bytes) -> PreparedDocument:
    """Rewrite the text runs of an RTF file, and list its paragraphs, headers and footers."""
    return _RtfEditor().edit_document(data)


class _RtfEditor:
    def __init__(self) -> None:
        self._document = PreparedDocument(b"")
        self._output = bytearray()
        self._groups = [_Group()]
        self._font_names: dict[int, str] = {}
        self._font_code_pages: dict[int, int] = {}
        self._hidden_style_numbers: set[int] = set()
        self._code_page = 1252
        self._is_optional_destination = False  # the previous token was \*
        # The text since the last control word: its source, its decoded part, and its undecoded bytes.
        self._run_source = bytearray()
        self._run_text = ""
        self._run_bytes = bytearray()
        self._fallback_remaining = 0

    @property
    def _group(self) -> _Group:
        return self._groups[-1]

    def edit_document(self, data: bytes) -> PreparedDocument:
        for token, source in _iterate_tokens(data):
            name = (token[1] or token[4] or b"").decode("latin-1")
            if self._read_text(token, name):
                self._run_source += source
                continue
            self._end_run()
            self._output += source
            if source == b"{":
                self._groups.append(replace(self._group))
            elif source == b"}":
                self._end_group()
            elif self._group.destination is _Destination.STYLE:
                self._define_style(name, int(token[2] or 1))
            elif self._group.destination is not _Destination.IGNORED:
                self._apply_control_word(name, int(token[2] or 1))
            self._is_optional_destination = name == "*"
        self._end_run()
        self._end_paragraph(self._group)
        self._document.data = bytes(self._output)
        return self._document

    def _read_text(self, token: re.Match[bytes], name: str) -> bool:
        """Add `token` to the current run if it is text, and return whether it is."""
        if name == "u" or name in _CHARACTERS:
            self._decode_run_bytes()
            self._run_text += _CHARACTERS.get(name) or chr(int(token[2] or 0) % 0x10000)
            self._fallback_remaining = self._group.fallback_length if name == "u" else 0
        elif name or token[0] in (b"{", b"}"):
            return False
        else:
            data = bytes.fromhex(token[3].decode()) if token[3] else token[0].translate(None, b"\r\n")
            self._run_bytes += data[self._fallback_remaining :]
            self._fallback_remaining = max(0, self._fallback_remaining - len(data))
        return True

    def _decode_run_bytes(self) -> None:
        code_page = self._font_code_pages.get(self._group.font_number, self._code_page)
        self._run_text += self._run_bytes.decode(f"cp{code_page}", "replace")
        self._run_bytes.clear()

    def _end_run(self) -> None:
        if not self._run_source:
            return
        self._decode_run_bytes()
        group = self._group
        text = replace_surrogates(self._run_text)
        visible_text = text
        match group.destination:
            case _Destination.BODY | _Destination.MARGIN:
                run_format = replace(group.run_format, font=self._font_names.get(group.font_number))
                visible_text = runs.format_run(text, run_format, self._document.omissions)
                group.paragraph.append(visible_text)
                if group.current_field and text:
                    group.current_field.has_result = True
            case _Destination.FONT_NAME if text.strip("; "):
                self._font_names[group.font_number] = self._font_names.get(group.font_number, "") + text.strip(";")
            case _Destination.INSTRUCTION if group.current_field:
                group.current_field.instruction += text
            case _Destination.OPTION if group.current_field:
                group.current_field.options.append(text)
        self._output += self._run_source if visible_text == text else _encode_text(visible_text)
        self._run_source.clear()
        self._run_text = ""
        self._fallback_remaining = 0

    def _end_group(self) -> None:
        if len(self._groups) == 1:
            return
        closed_group = self._groups.pop()
        if closed_group.paragraph is not self._group.paragraph:
            self._end_paragraph(closed_group)
        closed_field = closed_group.current_field
        if closed_field and closed_field is not self._group.current_field and not closed_field.has_result:
            result = closed_field.results.get("ffres", _DEFAULT_RESULT)
            selected_index = closed_field.results.get("ffdefres", 0) if result == _DEFAULT_RESULT else result
            text = runs.format_field(closed_field.instruction, selected_index, closed_field.options)
            if text and self._group.destination in (_Destination.BODY, _Destination.MARGIN):
                text = runs.format_run(text, self._group.run_format, self._document.omissions)
                self._group.paragraph.append(text)
                self._output += _encode_text(text)

    def _end_paragraph(self, group: _Group) -> None:
        text = "".join(group.paragraph)
        group.paragraph.clear()
        if group.destination is _Destination.MARGIN:
            self._document.margin_lines.append(text)
        else:
            self._document.texts.append(SourceText(text))

    def _define_style(self, name: str, value: int) -> None:
        """Apply a control word of the style sheet, of which only the hidden property is needed."""
        if name in ("s", "cs", "ds", "ts"):
            self._group.style_number = value
        elif (name == "v" and value) or (name == "sbasedon" and value in self._hidden_style_numbers):
            self._hidden_style_numbers.add(self._group.style_number)
        elif name == "v":
            self._hidden_style_numbers.discard(self._group.style_number)

    def _apply_control_word(self, name: str, value: int) -> None:
        group = self._group
        if name in _OMISSIONS:
            self._document.omissions.append(_OMISSIONS[name])
        if name == "mmath":
            self._document.equation_count += 1

        if name in _DESTINATIONS or self._is_optional_destination:
            group.destination = _DESTINATIONS.get(name, _Destination.IGNORED)
            group.paragraph = []
            group.run_format = replace(group.run_format, position=runs.Position.BASELINE)
        elif name in _PARAGRAPH_ENDS:
            self._end_paragraph(group)
        elif name == "uc":
            group.fallback_length = value
        elif name == "fcharset" and value in _CODE_PAGES_BY_CHARSET:
            self._font_code_pages[group.font_number] = _CODE_PAGES_BY_CHARSET[value]
        elif name == "ansicpg" and _is_known_code_page(value):
            self._code_page = value
        elif name == "field":
            group.current_field = _Field()
        elif name in ("ffres", "ffdefres") and group.current_field:
            group.current_field.results[name] = value
        elif name in ("s", "cs") and value in self._hidden_style_numbers:
            group.run_format = replace(group.run_format, is_hidden=True)
        else:
            _apply_character_property(group, name, value)


def _apply_character_property(group: _Group, name: str, value: int) -> None:
    match name:
        case "plain":
            group.run_format = runs.RunFormat()
            group.font_number = -1
        case "v":
            group.run_format = replace(group.run_format, is_hidden=bool(value))
        case "up" | "dn":
            group.run_format = replace(group.run_format, raised_half_points=value if name == "up" else 0)
        case "deleted":
            group.run_format = replace(group.run_format, is_deleted=bool(value))
        case "f":
            group.font_number = value
        case _ if name in _POSITIONS:
            group.run_format = replace(group.run_format, position=_POSITIONS[name])


def _iterate_tokens(data: bytes) -> Iterator[tuple[re.Match[bytes], bytes]]:
    """Yield each token and its source, which for `\\binN` includes the N bytes that follow it."""
    offset = 0
    while token := _TOKEN.match(data, offset):
        offset = token.end()
        if token[1] == b"bin":
            offset += max(0, int(token[2] or 0))
        yield token, data[token.start() : offset]


def _encode_text(text: str) -> bytes:
    code_units = (unit for (unit,) in struct.iter_unpack("<h", text.encode("utf-16-le")))
    return b"{\\uc1 " + b"".join(b"\\u%d?" % unit for unit in code_units) + b"}"


def _is_known_code_page(code_page: int) -> bool:
    try:
        codecs.lookup(f"cp{code_page}")
    except LookupError:
        return False
    return True

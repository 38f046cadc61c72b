"""Computes the displayed text of a text run or a field. All document formats share these rules."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from perdure.services.documents import markup, symbols
from perdure.services.documents.results import (
    HIDDEN_TEXT,
)

NON_BREAKING_HYPHEN = "\u2011"
# An exponent can be raised instead of being a superscript. A smaller shift or a longer run only adjusts the layout.
_MIN_EXPONENT_HALF_POINTS = 4
_MAX_EXPONENT_CHARS = 4
_SYMBOL_FIELD = re.compile(r'SYMBOL\s+(0x[\da-f]{1,4}|\d{1,5})(?:.*\\f\s*"?([^"\\]+))?', re.IGNORECASE)


class Position(Enum):
    """The vertical position of a text run."""

    BASELINE = auto()
    SUPERSCRIPT = auto()
    SUBSCRIPT = auto()

    @classmethod
    def from_offset(cls, offset: float) -> Position:
        """Return the position of text that is raised by `offset`, or lowered if `offset` is negative."""
        if offset == 0:
            return cls.BASELINE
        return cls.SUPERSCRIPT if offset > 0 else cls.SUBSCRIPT


@dataclass(frozen=True)
class RunFormat:
    """The properties that change what a run's text means."""

    font: str | None = None
    position: Position = Position.BASELINE
    raised_half_points: int = 0
    is_hidden: bool = False
    is_deleted: bool = False  # by a tracked change
    is_struck: bool = False  # set only for formats in which anydoc does not detect strikethrough


def format_run(text: str, run_format: RunFormat, omissions: list[str]) -> str:
    """Return `text` as it is displayed. For hidden or deleted text, return "" and append to `omissions`."""
    if not text.strip():
        return text
    if run_format.is_hidden or run_format.is_deleted:
        omissions.append("tracked deletions" if run_format.is_deleted else HIDDEN_TEXT)
        return ""
    text = symbols.map_symbols(text, run_format.font)
    if run_format.position is not Position.BASELINE:
        text = markup.format_script(text, is_superscript=run_format.position is Position.SUPERSCRIPT)
    elif run_format.raised_half_points >= _MIN_EXPONENT_HALF_POINTS and len(text.strip()) <= _MAX_EXPONENT_CHARS:
        text = markup.format_script(text, is_superscript=True)
    return f"~~{text}~~" if run_format.is_struck else text


def format_field(instruction: str, selected_index: int = 0, options: Sequence[str] = ()) -> str:
    """Return the text that Word displays for a field that has no stored result.

    Args:
        instruction: The field's code, such as `FORMCHECKBOX`.
        selected_index: 1 for a checkbox that is checked, or the index in `options` for a drop-down list.
        options: The entries of a drop-down list.
    """
    name, _, arguments = instruction.strip().partition(" ")
    match name.upper():
        case "FORMCHECKBOX":
            return symbols.format_checkbox(selected_index == 1)
        case "FORMDROPDOWN" if 0 <= selected_index < len(options):
            return options[selected_index]
        case "MACROBUTTON" | "GOTOBUTTON":
            return arguments.strip().partition(" ")[2]
        case "EQ":
            return f"[equation: {arguments.strip()}]"
        case "SYMBOL" if symbol := _SYMBOL_FIELD.search(instruction):
            code = int(symbol[1], 16 if "x" in symbol[1].lower() else 10)
            return format_symbol(code, (symbol[2] or "").strip())
    return ""


def format_symbol(code: int, font: str) -> str:
    """Return the Unicode equivalent of the character `code` in `font`."""
    character = chr(code)
    if symbols.is_symbol_font(font) and code < 0x100:
        character = chr(0xF000 + code)
    return symbols.map_symbol(character, font) if symbols.is_private_symbol(character) else character

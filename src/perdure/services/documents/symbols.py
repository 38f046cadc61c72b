"""Maps the characters of symbol fonts to Unicode. In the font Symbol, "m" is shown as "µ"."""
# ruff: noqa: RUF001

import re

CHECKED_BOX = "☒"
UNCHECKED_BOX = "☐"

_PRIVATE_USE_OFFSET = 0xF000  # Windows stores a symbol font's character 0x6D as U+F06D


def _build_table(characters_by_first_code: dict[int, str]) -> dict[int, str]:
    return {
        code: character
        for first_code, characters in characters_by_first_code.items()
        for code, character in enumerate(characters, first_code)
    }


_SYMBOL = _build_table(
    {
        0x21: "!∀#∃%&∋()∗+,−./0123456789:;<=>?",
        0x40: "≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_",
        0x60: "‾αβχδεφγηιϕκλµνοπθρστυϖωξψζ{|}∼",
        0xA0: "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵",
        0xC0: "ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓",
        0xE0: "◊⟨®©™∑⎛⎜⎝⎡⎢⎣⎧⎨⎩⎪",
        0xF1: "⟩∫⌠⎮⌡⎞⎟⎠⎤⎥⎦⎫⎬⎭",
    }
)
_COMMON_WINGDINGS = _build_table({0x6F: "☐", 0xA7: "▪☐", 0xD8: "➢", 0xFB: "✗✓☒☑"})
_WINGDINGS = _COMMON_WINGDINGS | _build_table(
    {
        0x21: "✏✂",
        0x28: "☎✆✉",
        0x43: "👍👎☜☞",
        0x4A: "☺😐☹",
        0x6C: "●❍■",
        0x70: "☐❑❒⬧⧫◆❖⬥☒",
        0x80: "⓪①②③④⑤⑥⑦⑧⑨⑩⓿❶❷❸❹❺❻❼❽❾❿·•▪○",
        0xA4: "◉◎",
        0xAB: "★",
        0xDF: "←→↑↓",
        0xE7: "←→↑↓",
        0xEF: "⇦⇨⇧⇩",
    }
)
_TABLES = {
    "symbol": _SYMBOL,
    "wingdings": _WINGDINGS,
    "wingdings2": _build_table({0x4F: "✗✓☒☑☒☒", 0x97: "•●○", 0xA2: "■☐"}),
    "wingdings3": {},
    "webdings": _build_table({0x61: "✓", 0x63: "☐", 0x72: "✕"}),
    "zapfdingbats": _build_table({0x33: "✓✔✕✖✗✘", 0x48: "★", 0x6C: "●❍■❏❐❑❒▲▼◆"}),
}
# LibreOffice substitutes OpenSymbol for both Symbol and Wingdings when it exports a PDF.
_OPEN_SYMBOL = _SYMBOL | _COMMON_WINGDINGS
_FONT_NAME_NOISE = re.compile(r"^[a-z]{6}\+|,.*|[\s'\"-]|(mt|regular)$")


def is_symbol_font(font: str | None) -> bool:
    """Return whether `font` displays other characters than those that its codes have in Unicode."""
    return _normalize_font_name(font) in _TABLES


def is_dingbat_font(font: str) -> bool:
    """Return whether `font` has only pictograms, so that none of its codes represents a letter."""
    return is_symbol_font(font) and _normalize_font_name(font) != "symbol"


def is_private_symbol(character: str) -> bool:
    """Return whether `character` is in the private use range in which Windows stores symbol font codes."""
    return _PRIVATE_USE_OFFSET + 0x20 <= ord(character) <= _PRIVATE_USE_OFFSET + 0xFF


def map_symbols(text: str, font: str | None) -> str:
    """Return the characters that `font` displays for `text`. An unknown glyph becomes a description in brackets."""
    if not is_symbol_font(font):
        return text
    return "".join(map_symbol(character, font or "") for character in text)


def map_symbol(character: str, font: str) -> str:
    """Return the Unicode equivalent of the glyph that the symbol font `font` has for `character`."""
    if is_private_symbol(character):
        code = ord(character) - _PRIVATE_USE_OFFSET
    elif encoded := character.encode("cp1252", "ignore"):
        code = encoded[0]
    else:
        return character
    if code <= 0x20:
        return chr(code)
    font_name = _normalize_font_name(font)
    table = _OPEN_SYMBOL if font_name == "opensymbol" else _TABLES.get(font_name, {})
    return table.get(code) or f"[{font} symbol {code}]"


def format_checkbox(is_checked: bool) -> str:
    """Return the character for a checked or an unchecked box."""
    return CHECKED_BOX if is_checked else UNCHECKED_BOX


def _normalize_font_name(font: str | None) -> str:
    return _FONT_NAME_NOISE.sub("", (font or "").lower())

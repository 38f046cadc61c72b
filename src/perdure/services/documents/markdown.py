"""Removes comments and hidden HTML from Markdown, and converts its HTML tables. All other source is unchanged."""

import re

from markdown_it import MarkdownIt

from perdure.services.documents import css, html
from perdure.services.documents.results import (
    HIDDEN_TEXT,
    FileText,
)

_CODE_SPAN = re.compile(r"(?<!`)(`++)(?:[^`\n]|(?!\1(?!`))`++)++\1")
# An inline HTML comment must end within its paragraph. The last alternative is the idiom `[//]: # (comment)`.
_COMMENT_PATTERN = r"^[ \t]*<!--.*?-->|<!--(?:(?!\n\n).)*?-->|^\[[^\]\n]*\]:[ \t]*(?:#|<>)[ \t]+[(\"'][^\n]*"
_MDX_COMMENT_PATTERN = r"\{/\*.*?\*/\}"
_START_TAG_PATTERN = r"<(?P<tag>[a-z][\w-]*)(?P<attributes>\s[^<>]*)?>"
_FLAGS = re.MULTILINE | re.DOTALL | re.IGNORECASE
_MARKDOWN_MARKUP = re.compile(f"{_COMMENT_PATTERN}|{_START_TAG_PATTERN}", _FLAGS)
_MDX_MARKUP = re.compile(f"{_COMMENT_PATTERN}|{_MDX_COMMENT_PATTERN}|{_START_TAG_PATTERN}", _FLAGS)
_STYLE_ATTRIBUTE = re.compile(r"""\bstyle\s*=\s*("[^"]*"|'[^']*')""", re.IGNORECASE)
_QUOTED_VALUE = re.compile(r""""[^"]*"|'[^']*'""")
_REPLACED_TAGS = ("table", "style", "script")


def convert_markdown(data: bytes) -> FileText:
    """Convert UTF-8 Markdown."""
    return _replace_markup(data.decode(), _MARKDOWN_MARKUP)


def convert_mdx(data: bytes) -> FileText:
    """Convert UTF-8 MDX, which also has JSX comments."""
    return _replace_markup(data.decode(), _MDX_MARKUP)


def _replace_markup(source: str, markup_pattern: re.Pattern[str]) -> FileText:
    masked_source = _mask_code(source)
    pieces: list[str] = []
    omissions: list[str] = []
    offset = 0
    for match in markup_pattern.finditer(masked_source):
        tag = (match["tag"] or "").lower()
        is_hidden = _has_hiding_attribute(match["attributes"] or "")
        is_replaced = not tag or is_hidden or tag in _REPLACED_TAGS
        if match.start() < offset or not is_replaced:
            continue
        end_offset = _find_element_end(tag, masked_source, match.end()) if tag else match.end()
        if end_offset is None:
            continue

        pieces.append(source[offset : match.start()])
        if is_hidden:
            omissions.append(HIDDEN_TEXT)
        elif tag == "table":
            table = html.convert_html(source[match.start() : end_offset].encode())
            pieces += ["\n\n", *(text for _, text in table.parts), "\n\n"]
            omissions += table.omissions
        offset = end_offset

    pieces.append(source[offset:])
    return FileText([(None, "".join(pieces))], omissions)


def _has_hiding_attribute(attributes: str) -> bool:
    attribute_names = re.split(r"[\s=/]+", _QUOTED_VALUE.sub("", attributes).lower())
    styles = (css.parse_inline_style(quoted_style[1:-1]) for quoted_style in _STYLE_ATTRIBUTE.findall(attributes))
    return "hidden" in attribute_names or any(map(css.is_hidden_by_style, styles))


def _mask_code(source: str) -> str:
    """Replace each character of code blocks and code spans with "x", which preserves all offsets."""
    lines = source.split("\n")
    for token in MarkdownIt().disable("inline").parse(source):
        if token.map and token.type in ("fence", "code_block"):
            for line_index in range(*token.map):
                lines[line_index] = "x" * len(lines[line_index])
    return _CODE_SPAN.sub(lambda match: "x" * len(match[0]), "\n".join(lines))


def _find_element_end(tag: str, source: str, content_offset: int) -> int | None:
    """Return the offset after the end tag of the element whose content starts at `content_offset`, if it has one."""
    depth = 1
    for match in re.compile(rf"<(/?){tag}(?![\w-])[^<>]*>", re.IGNORECASE).finditer(source, content_offset):
        depth += -1 if match[1] else 1
        if depth == 0:
            return match.end()
    return None

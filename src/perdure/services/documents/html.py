"""Converts HTML to Markdown with html-to-markdown, after editing the tree to contain only its visible text."""

import re
from itertools import product
from string import ascii_lowercase

import html_to_markdown
from lxml import etree, html

from perdure.services.documents import css, markup, symbols
from perdure.services.documents.results import (
    HIDDEN_TEXT,
    FileText,
    UnreadableFileError,
)

MAX_CELLS = 2_000_000
MAX_DEPTH = 800  # html-to-markdown silently drops content that is nested slightly deeper
_NON_CONTENT_SELECTOR = "head, title, script, style, template, noscript, datalist, annotation, annotation-xml, rp"
# The omission that is reported when an element is removed, by selector.
_OMITTED_ELEMENTS = {
    "nav": "navigation",
    "svg, canvas": "drawings",
    "iframe, frame, object, embed, video, audio": "the pages or objects that it embeds",
}
_MAX_COLUMN_SPAN = 1000  # as in the HTML standard
_ROW_CONTAINER_TAGS = ("table", "thead", "tbody", "tfoot", "tr")
_HEADING_TAGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_LIST_TYPES = {
    **dict.fromkeys(("lower-alpha", "lower-latin"), "a"),
    **dict.fromkeys(("upper-alpha", "upper-latin"), "A"),
    "lower-roman": "i",
    "upper-roman": "I",
    "decimal": "1",
}
_ROMAN_DIGITS = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
_MAX_ROMAN_NUMBER = 399
_MAX_MARKUP_CHARS = 5000  # between two text nodes; a match that is further away is another occurrence
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")
_HIDDEN_SELECTOR = "[hidden], dialog:not([open])"
_PAGE_END_TAG = re.compile(rb"</(html|body)\s*>", re.IGNORECASE)  # browsers also render the content after these
_TABLE_PLACEHOLDER = re.compile("\ue000(\\d+)\ue000")
# html-to-markdown escapes these with a backslash, and has no option to disable that. A model would copy "a\[0\]" into
# its answer, so each is replaced by a Unicode noncharacter during the conversion.
_ESCAPED_CHARACTERS = "\\[]<>`&-+*_=.)~"
_NONCHARACTERS = "".join(chr(0xFDE0 + index) for index in range(len(_ESCAPED_CHARACTERS)))
_TO_NONCHARACTERS = str.maketrans(_ESCAPED_CHARACTERS, _NONCHARACTERS)
_FROM_NONCHARACTERS = str.maketrans(_NONCHARACTERS, _ESCAPED_CHARACTERS)
_MARKDOWN_SYNTAX = re.compile(r"[\\\[\]<`]|&(?=#?\w+;)|^\s*(?:[-+*_=>~]+|\d*[.)])", re.MULTILINE)
# Unescaped, these would start a block that hides the following headings from a Markdown parser.
_UNTERMINATED_BLOCK = re.compile(r"\s*(```|~~~|<[!?]|<(pre|script|style|textarea)\b)", re.IGNORECASE)
_OPTIONS = html_to_markdown.ConversionOptions(
    bullets="-",
    extract_metadata=False,
    inline_data_media="alt_text_only",
    # The library's preprocessing would also drop forms, and any element whose class name resembles navigation.
    preprocessing=html_to_markdown.PreprocessingOptions(enabled=False),
)


def convert_html(data: bytes) -> FileText:
    """Convert UTF-8 HTML. Any text that html-to-markdown drops is appended under the heading "Other text"."""
    parser = html.HTMLParser(encoding="utf-8", remove_comments=True, huge_tree=True)
    root = etree.fromstring(_PAGE_END_TAG.sub(b"", data) or b" ", parser)
    if not isinstance(root, html.HtmlElement):
        return FileText([])
    if root.xpath("/*" * MAX_DEPTH):
        raise UnreadableFileError(f"has elements nested {MAX_DEPTH} deep", "close its unclosed tags")

    styles = css.compute_styles(root)
    omissions = _remove_hidden_elements(root, styles)
    _map_symbol_fonts(root, styles)
    _insert_list_labels(root, styles)
    _replace_styles_with_tags(styles)
    omissions += _remove_omitted_elements(root)
    _replace_form_controls(root)
    for element in reversed(list(root.iter("sup", "sub"))):
        script = markup.format_script(element.text_content(), is_superscript=element.tag == "sup")
        _replace_with_text(element, "span", script)
    source_texts = [str(text) for text in root.itertext()]

    _protect_text(root)
    tables = _extract_tables(root)
    markdown = _TABLE_PLACEHOLDER.sub(lambda match: f"\n\n{tables.pop(match[1], '')}\n\n", _convert_element(root))
    markdown = markdown.translate(_FROM_NONCHARACTERS)

    if lost_texts := _find_lost_texts(source_texts, markdown):
        markdown = "\n\n".join([markdown, "# Other text", *map(markup.escape_block_syntax, lost_texts)])
    return FileText([(None, markdown)], omissions)


def _remove_hidden_elements(root: html.HtmlElement, styles: dict[html.HtmlElement, css.Style]) -> list[str]:
    """Remove the elements that a browser does not display, and return the omission if any of them had text."""
    for element in root.cssselect(_NON_CONTENT_SELECTOR):
        element.drop_tree()
    # A page that hides its body reveals it with a script after loading.
    for element in root.cssselect("html, body"):
        element.attrib.clear()
        styles.pop(element, None)

    hidden_elements = root.cssselect(_HIDDEN_SELECTOR)
    hidden_elements += [element for element, style in styles.items() if css.is_hidden_by_style(style)]
    has_hidden_text = any(
        element.text_content().strip() for element in hidden_elements if root in element.iterancestors()
    )
    for element in hidden_elements:
        if element.tag in ("td", "th") and styles.get(element, {}).get("visibility") == "hidden":
            # An invisible cell still occupies its column.
            element.text = ""
            del element[:]
        elif element.getparent() is not None:
            element.drop_tree()
    return [HIDDEN_TEXT] if has_hidden_text else []


def _map_symbol_fonts(root: html.HtmlElement, styles: dict[html.HtmlElement, css.Style]) -> None:
    """Replace text in a symbol font with its Unicode equivalent. Elements inherit their parent's font."""
    fonts: dict[html.HtmlElement | None, str | None] = {element: element.get("face") for element in root.iter("font")}
    fonts |= {element: style["font-family"] for element, style in styles.items() if "font-family" in style}
    if not any(map(symbols.is_symbol_font, fonts.values())):
        return

    for element in root.iter():
        parent_font = fonts.get(element.getparent())
        fonts[element] = fonts.get(element) or parent_font
        if element.text:
            element.text = symbols.map_symbols(element.text, fonts[element])
        if element.tail:
            element.tail = symbols.map_symbols(element.tail, parent_font)


def _insert_list_labels(root: html.HtmlElement, styles: dict[html.HtmlElement, css.Style]) -> None:
    """Write the label into each item of a list that Markdown cannot number, so that "clause (b)" can be found."""
    for ordered_list in list(root.iter("ol")):
        style = styles.get(ordered_list, {})
        keywords = f"{style.get('list-style-type', '')} {style.get('list-style', '')}".split()
        list_type = next((_LIST_TYPES[word] for word in keywords if word in _LIST_TYPES), ordered_list.get("type", "1"))
        items = ordered_list.findall("li")
        is_reversed = "reversed" in ordered_list.attrib
        if list_type == "1" and not is_reversed and not any(item.get("value") for item in items):
            continue

        number = _parse_list_number(ordered_list.get("start", ""), len(items) if is_reversed else 1)
        for item in items:
            number = _parse_list_number(item.get("value", ""), number)
            item.text = f"({_format_list_number(number, list_type)}) {item.text or ''}"
            number += -1 if is_reversed else 1
        ordered_list.tag = "ul"


def _parse_list_number(value: str, default: int) -> int:
    match = re.match(r"\s*(-?\d{1,9})", value)
    return int(match[1]) if match else default


def _format_list_number(number: int, list_type: str) -> str:
    """Return `number` in the numerals that the `type` attribute of a list selects."""
    label = ""
    if list_type in ("a", "A") and number > 0:
        while number:
            number, letter_index = divmod(number - 1, len(ascii_lowercase))
            label = ascii_lowercase[letter_index] + label
    elif list_type in ("i", "I") and 0 < number <= _MAX_ROMAN_NUMBER:
        tens = _ROMAN_DIGITS[number // 10 % 10].translate(str.maketrans("ivx", "xlc"))
        label = "c" * (number // 100) + tens + _ROMAN_DIGITS[number % 10]
    return (label.upper() if list_type.isupper() else label) or str(number)


def _replace_styles_with_tags(styles: dict[html.HtmlElement, css.Style]) -> None:
    """Wrap the content of each styled element, or of each of its cells, in the tag that has the same effect."""
    for element, style in styles.items():
        element.attrib.pop("style", "")
        tag = css.get_equivalent_tag(style)
        if tag is None:
            continue
        targets = element.cssselect("td, th") if element.tag in _ROW_CONTAINER_TAGS else [element]
        for target in targets:
            wrapper = html.Element(tag)
            wrapper.text = target.text
            wrapper.extend(list(target))
            target.text = None
            target.append(wrapper)


def _remove_omitted_elements(root: html.HtmlElement) -> list[str]:
    """Remove the elements that have no text equivalent, and return their omissions."""
    omissions = []
    for selector, name in _OMITTED_ELEMENTS.items():
        for element in root.cssselect(selector):
            omissions.append(name)
            if element.tag in ("embed", "frame"):  # the parser does not know that these have no content
                element.drop_tag()
            else:
                element.drop_tree()
    if any(not image.get("alt") for image in root.iter("img")):
        omissions.append("pictures")
    return omissions


def _replace_form_controls(root: html.HtmlElement) -> None:
    """Replace each form control with its displayed value."""
    for control in list(root.iter("input", "select")):
        control_type = control.get("type", "").lower()
        if control.tag == "select":
            options = control.cssselect("option[selected]") or control.cssselect("option")[:1]
            text = f"[{', '.join(option.text_content().strip() for option in options)}]"
        elif control_type in ("checkbox", "radio"):
            text = symbols.format_checkbox("checked" in control.attrib)
        elif control_type in ("hidden", "password") or not control.get("value"):
            text = ""
        else:
            text = f"[{control.get('value')}]"
        _replace_with_text(control, "span", f" {text} " if text else "")


def _replace_with_text(element: html.HtmlElement, tag: str, text: str) -> None:
    element.clear(keep_tail=True)
    element.tag = tag
    element.text = text


def _find_lost_texts(source_texts: list[str], markdown: str) -> list[str]:
    """Return those of the page's text nodes that the converter dropped."""
    output = _NOT_ALPHANUMERIC.sub("", markdown)
    lost_texts = []
    position = 0
    for text in source_texts:
        key = _NOT_ALPHANUMERIC.sub("", text)
        # Nodes are almost always in the same order in the output, so the search is linear.
        index = output.find(key, position)
        if index < 0 and key not in output:
            lost_texts.append(" ".join(text.split()))
        elif index >= 0 and (index - position < _MAX_MARKUP_CHARS or output.find(key) == index):
            position = index + len(key)
    return lost_texts


def _protect_text(root: html.HtmlElement) -> None:
    """Replace the characters that the converter would escape. It escapes nothing in code."""
    code_elements = {descendant for code in root.iter("pre", "code") for descendant in code.iter()}
    for element in root.iter():
        if element.text and element not in code_elements:
            element.text = _protect_syntax(element.text)
        if element.tail and element.getparent() not in code_elements:
            element.tail = _protect_syntax(element.tail)
        if element.tag == "img":
            element.set("alt", _protect_syntax(element.get("alt", "")))


def _protect_syntax(text: str) -> str:
    if _UNTERMINATED_BLOCK.match(text):
        return text
    return _MARKDOWN_SYNTAX.sub(lambda match: match[0].translate(_TO_NONCHARACTERS), text)


def _convert_element(element: html.HtmlElement) -> str:
    return html_to_markdown.convert(html.tostring(element, encoding="unicode", with_tail=False), _OPTIONS).content or ""


def _extract_tables(root: html.HtmlElement) -> dict[str, str]:
    """Replace each data table with a placeholder, and return the tables as Markdown by placeholder key."""
    tables: dict[str, str] = {}
    remaining_cell_count = MAX_CELLS
    for table in root.xpath("//table[(tr | */tr)[count(th) > 1]]"):
        _flatten_nested_tables(table)
    for table in list(root.iter("table")):
        rows = table.cssselect("tr")
        if _is_layout_table(table, rows):
            for element in table.xpath(". | ./* | ./tr/* | ./*/tr | ./*/tr/*"):
                element.tag = "div"
            continue

        grid, cell_count = _build_grid(rows, remaining_cell_count)
        remaining_cell_count -= cell_count
        captions = "".join(f"{caption.text_content().strip()}\n\n" for caption in table.iter("caption"))
        key = str(len(tables))
        tables[key] = captions + markup.format_table(grid)
        _replace_with_text(table, "p", f"\ue000{key}\ue000")
    return tables


def _flatten_nested_tables(table: html.HtmlElement) -> None:
    """Turn the tables within the cells of `table` into lines of text, so that its own rows and columns are kept."""
    for element in table.xpath(".//table | .//table//*"):
        if element.tag in ("td", "th"):
            element.tag = "span"
            element.tail = " " if element.getnext() is None else "; "
        elif element.tag in (*_ROW_CONTAINER_TAGS, "caption"):
            element.tag = "div"


def _is_layout_table(table: html.HtmlElement, rows: list[html.HtmlElement]) -> bool:
    has_sections = table.cssselect("td h1, td h2, td h3") and not table.cssselect("th")
    if has_sections or table.cssselect("td table"):
        return True
    return all(len(row.cssselect("td, th")) < 2 for row in rows)


def _build_grid(rows: list[html.HtmlElement], max_cell_count: int) -> tuple[list[markup.Row], int]:
    """Expand the row and column spans of `rows`. Return the grid, and the number of positions that its cells cover."""
    cells_by_position: dict[tuple[int, int], markup.Cell] = {}
    cell_count = 0
    for row_index, row in enumerate(rows):
        column_index = 0
        for element in row.cssselect("td, th"):
            while (row_index, column_index) in cells_by_position:
                column_index += 1
            row_span = _parse_span(element, "rowspan", len(rows) - row_index)
            column_span = _parse_span(element, "colspan", _MAX_COLUMN_SPAN)
            cell_count += row_span * column_span
            if cell_count > max_cell_count:
                raise UnreadableFileError(f"has more than {MAX_CELLS:,} cells", "split it")

            cell = markup.Cell(_convert_cell(element), is_merged=column_span > 1)
            positions = product(range(row_index, row_index + row_span), range(column_index, column_index + column_span))
            cells_by_position |= dict.fromkeys(positions, cell)

    column_count = max((column_index + 1 for _, column_index in cells_by_position), default=0)
    grid: list[markup.Row] = [
        [cells_by_position.get((row_index, column_index), markup.EMPTY_CELL) for column_index in range(column_count)]
        for row_index in range(len(rows))
    ]
    return grid, cell_count


def _convert_cell(cell: html.HtmlElement) -> str:
    for element in (cell, *cell.iter(*_HEADING_TAGS)):
        element.tag = "div"
    return _convert_element(cell) if len(cell) else cell.text or ""


def _parse_span(cell: html.HtmlElement, attribute_name: str, max_span: int) -> int:
    match = re.match(r"\s*(\d{1,9})", cell.get(attribute_name, ""))
    span = int(match[1]) if match else 1
    if span == 0:  # in HTML, rowspan="0" extends to the last row, and colspan="0" is invalid
        return max_span if attribute_name == "rowspan" else 1
    return min(span, max_span)

"""Preprocesses an .xlsx file so that its cells contain the displayed text, and reads its drawings and controls."""

import re
from dataclasses import dataclass, field
from itertools import product

from lxml import etree, html

from perdure.services.documents import symbols
from perdure.services.documents.office import ooxml
from perdure.services.documents.office.loss_check import Chart, PreparedDocument, SourceText
from perdure.services.documents.office.ooxml import get_property, is_true
from perdure.services.documents.office.package import Element, Package, get_attribute, get_integer, replace_element
from perdure.services.documents.office.runs import Position, RunFormat, format_run

HIDDEN_CELLS = "hidden rows or columns"

_MAX_COLUMNS = 16_384
_CELL_REFERENCE = re.compile(r"([A-Z]+)(\d+)")
_MARGIN_CODE = re.compile(r'&("[^"]*"|\d+|K[\da-fA-F+-]{6}|.)')
_ESCAPED_CONTROL_CHARACTER = re.compile(r"_x00[01][\dA-F]_")
_DEFAULT_FORMAT = RunFormat()


@dataclass
class _Workbook:
    shared_strings: list[str] = field(default_factory=list)
    cell_formats: dict[str | None, RunFormat] = field(default_factory=dict)  # by style index, without default formats


def prepare_xlsx(package: Package, main_part: str, document: PreparedDocument) -> None:
    """Edit the visible worksheets in `package`, and add their content to `document`."""
    if main_part.endswith(".bin"):
        document.omissions.append("any fonts, comments and drawings, which are not read from an .xlsb file")
        return
    workbook = _read_workbook(package, main_part)
    relationships = package.get_relationships(main_part)
    for _, root in package.list_related_parts("", "officeDocument"):
        for sheet in root.findall("{*}sheets/{*}sheet"):
            sheet_name = sheet.get("name", "")
            if sheet.get("state", "visible") != "visible":
                document.omissions.append(f"the hidden sheet {sheet_name!r}")
                continue
            document.sheet_names.append(sheet_name)
            relationship = relationships.get(get_attribute(sheet, "id") or "")
            sheet_root = package.get_root(relationship.target) if relationship else None
            if relationship and sheet_root is not None:
                _edit_cells(sheet_root, sheet_name, workbook, document)
                _read_drawings(package, relationship.target, sheet_name, document)
                for margin in sheet_root.findall("{*}headerFooter/*"):
                    document.margin_lines += parse_margin_lines(margin.text or "")


def parse_margin_lines(template: str) -> list[str]:
    """Return the lines of a sheet's header or footer, without its codes for sections, fonts and page numbers."""
    replacements = {"&": "&", "L": "\n", "C": "\n", "R": "\n"}
    return _MARGIN_CODE.sub(lambda code: replacements.get(code[1], ""), template).split("\n")


def _read_workbook(package: Package, main_part: str) -> _Workbook:
    workbook = _Workbook()
    for _, strings in package.list_related_parts(main_part, "sharedStrings"):
        workbook.shared_strings = [_edit_string(string) for string in strings.iterchildren("{*}si")]
    for _, styles in package.list_related_parts(main_part, "styles"):
        fonts = dict(enumerate(map(_read_font, styles.findall("{*}fonts/{*}font"))))
        for index, style in enumerate(styles.findall("{*}cellXfs/{*}xf")):
            cell_format = fonts.get(get_integer(style, "fontId"), _DEFAULT_FORMAT)
            if cell_format != _DEFAULT_FORMAT:
                workbook.cell_formats[str(index)] = cell_format
    return workbook


def _read_font(font: Element | None) -> RunFormat:
    name = get_property(font, "name") or get_property(font, "rFont")
    position = ooxml.POSITIONS.get(get_property(font, "vertAlign") or "", Position.BASELINE)
    is_struck = is_true(get_property(font, "strike"))
    return RunFormat(name if symbols.is_symbol_font(name) else None, position, is_struck=is_struck)


def _edit_string(string: Element) -> str:
    """Apply the formats of a string's runs to their text, and return the whole text."""
    pieces = []
    for text in string.iter("{*}t"):
        parent = next(text.iterancestors())
        if "_x00" in (text.text or ""):
            text.text = _ESCAPED_CONTROL_CHARACTER.sub(" ", text.text or "")
        if parent is string:
            pieces.append(text.text or "")
        elif not str(parent.tag).endswith("}rPh"):  # a phonetic reading, which Excel does not show by default
            text.text = format_run(text.text or "", _read_font(parent.find("{*}rPr")), [])
            pieces.append(text.text)
    return "".join(pieces)


def _edit_cells(sheet: Element, sheet_name: str, workbook: _Workbook, document: PreparedDocument) -> None:
    hidden_columns = {
        column_number
        for columns in sheet.findall("{*}cols/{*}col")
        if is_true(columns.get("hidden"))
        for column_number in range(get_integer(columns, "min"), min(get_integer(columns, "max"), _MAX_COLUMNS) + 1)
    }
    covered_cells = _find_covered_cells(sheet)
    omissions = {HIDDEN_CELLS} if hidden_columns else set()
    for row in sheet.iter("{*}row"):
        if is_true(row.get("hidden")):
            omissions.add(HIDDEN_CELLS)
            continue
        for cell in row.iterchildren("{*}c"):
            text = _edit_cell(cell, workbook, omissions)
            if text is None:
                continue
            position = _parse_range(cell.get("r", ""))[0] if hidden_columns or covered_cells else (0, 0)
            if position[0] not in hidden_columns and position not in covered_cells:
                document.texts.append(SourceText(text, sheet_name))
    document.omissions += sorted(omissions)


def _find_covered_cells(sheet: Element) -> set[tuple[int, int]]:
    """Return the column and row numbers of the cells in merged ranges, except the first cell of each range."""
    merged_ranges = sheet.findall("{*}mergeCells/{*}mergeCell")
    if not merged_ranges:
        return set()

    last_row_number = max((get_integer(row, "r") for row in sheet.iter("{*}row")), default=0)
    covered_cells: set[tuple[int, int]] = set()
    for merged_range in merged_ranges:
        (left, top), (right, bottom) = _parse_range(merged_range.get("ref", ""))
        positions = product(range(left, right + 1), range(top, min(bottom, last_row_number) + 1))
        covered_cells.update(position for position in positions if position != (left, top))
    return covered_cells


def _edit_cell(cell: Element, workbook: _Workbook, omissions: set[str]) -> str | None:
    """Apply a cell's font to its value, and return that if it is text."""
    cell_format = workbook.cell_formats.get(cell.get("s", "0"))
    if cell_format and cell_format.is_struck:  # anydoc would output a number without the strikethrough
        if "".join(cell.itertext()).strip():
            omissions.add("cells that are struck out")
        del cell[:]
        cell.attrib.pop("t", "")
        return None

    text = _read_cell_text(cell, workbook.shared_strings)
    if text is None:
        if len(cell) and str(cell[0].tag).endswith("}f") and not cell.findtext("{*}v"):
            omissions.add("formulas with no saved result, which saving the file in Excel would add")
        return None
    if cell_format:
        text = format_run(text, cell_format, [])
        namespace = etree.QName(cell).namespace
        del cell[:]
        cell.set("t", "str")
        etree.SubElement(cell, etree.QName(namespace, "v")).text = text
    return text


def _read_cell_text(cell: Element, shared_strings: list[str]) -> str | None:
    """Return the value of a cell if its type is one of the string types."""
    match cell.get("t"):
        case "s":
            value = cell.findtext("{*}v") or ""
            if value.isdecimal():
                return shared_strings[int(value)] if int(value) < len(shared_strings) else ""
        case "inlineStr":
            string = cell.find("{*}is")
            if string is not None:
                return _edit_string(string)
        case "str":
            return cell.findtext("{*}v") or ""
    return None


def _parse_range(reference: str) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the column and row numbers of the first and the last cell of a range such as "A1:B2"."""
    positions = []
    for letters, digits in _CELL_REFERENCE.findall(reference) or [("", "0")]:
        column_number = sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(letters[::-1]))
        positions.append((column_number, int(digits)))
    return positions[0], positions[-1]


def _read_drawings(package: Package, sheet_part: str, sheet_name: str, document: PreparedDocument) -> None:
    ooxml.inspect_related_parts(package, sheet_part, sheet_name, document)
    for name, drawing in package.list_related_parts(sheet_part, "drawing"):
        ooxml.resolve_alternatives(drawing)
        for control in list(drawing.iter("{*}compatExt")):  # a form control, which is read from its VML
            replace_element(next(control.iterancestors("{*}sp"), control))
        ooxml.edit_drawing_text(drawing, document.omissions)
        document.texts += [SourceText("", sheet_name, text) for text in ooxml.list_paragraphs(drawing)]
        document.equation_count += ooxml.count_equations(drawing)
        ooxml.inspect_related_parts(package, name, sheet_name, document)
    # A chart's values are also in cells, so finding them in the output does not prove that anydoc extracted the chart.
    document.charts = [Chart(chart.description, (), chart.location) for chart in document.charts]
    for relationship in package.get_relationships(sheet_part).values():
        vml = package.get_bytes(relationship.target)
        if relationship.type == "vmlDrawing" and vml.strip():
            _read_form_controls(vml, sheet_name, document)


def _read_form_controls(vml: bytes, sheet_name: str, document: PreparedDocument) -> None:
    root = html.fromstring(vml, parser=html.HTMLParser(encoding="utf-8"))  # Excel's VML is not well-formed XML
    for client_data in (element for element in root.iter() if element.get("objecttype") not in (None, "Note")):
        shape = next(client_data.iterancestors())
        if "hidden" in shape.get("style", ""):
            continue
        label = " ".join(" ".join(line.text_content() for line in shape.iter("div")).split())
        values = {str(child.tag).rpartition(":")[2]: child.text_content().strip() for child in client_data.iter()}
        if client_data.get("objecttype") in ("Checkbox", "Radio"):
            anchor_rows = values.get("anchor", "").split(",")[2:3]
            label = f"{symbols.format_checkbox(values.get('checked') == '1')} {label}"
            label += f" (in row {int(anchor_rows[0]) + 1})" if anchor_rows else ""
        if label:
            document.texts.append(SourceText("", sheet_name, label))
        else:
            document.omissions.append("form controls")

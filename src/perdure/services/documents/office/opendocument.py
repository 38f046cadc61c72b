"""Preprocesses an OpenDocument file (.odt, .ods or .odp) so that it contains exactly the displayed text."""

import re
from collections.abc import Iterator
from dataclasses import replace

from lxml import etree

from perdure.services.documents import symbols
from perdure.services.documents.office import runs
from perdure.services.documents.office.loss_check import Chart, PreparedDocument, SourceText
from perdure.services.documents.office.ooxml import EMBEDDED_OBJECTS, PICTURES
from perdure.services.documents.office.package import (
    Element,
    Package,
    get_attribute,
    get_integer,
    get_local_name,
    replace_element,
)
from perdure.services.documents.office.pptx import SLIDE_BREAK, SPEAKER_NOTES
from perdure.services.documents.office.xlsx import HIDDEN_CELLS
from perdure.services.documents.results import (
    HIDDEN_TEXT,
    build_password_error,
)

_URN = "urn:oasis:names:tc:opendocument:xmlns"
_SLIDE_BREAK_PAGE = f"""<page xmlns="{_URN}:drawing:1.0"><frame><text-box>
  <p xmlns="{_URN}:text:1.0">{SLIDE_BREAK}</p></text-box></frame></page>"""
_PARAGRAPHS = (f"{{{_URN}:text:1.0}}p", f"{{{_URN}:text:1.0}}h")
_TEXT_NAMESPACE = f"{{{_URN}:text:1.0}}"
_MAX_STYLE_DEPTH = 8
_MAX_COLUMNS = 16_384
_NOT_PARAGRAPH_TEXT = ("p", "h", "note", "frame", "title", "desc", "binary-data")

type _Style = dict[str, str]


def prepare_opendocument(package: Package, document: PreparedDocument) -> None:
    """Edit the body and the master pages in `package`, and add their content to `document`."""
    if b"encryption-data" in package.get_bytes("META-INF/manifest.xml"):
        raise build_password_error()
    content = package.get_root("content.xml")
    body = None if content is None else content.find("{*}body/*")
    if body is None:
        return

    styles_root = package.get_root("styles.xml")
    editor = _OpenDocumentEditor(package, document, [root for root in (styles_root, content) if root is not None], body)
    master_names = None  # a text document uses all of its master pages
    match get_local_name(body):
        case "spreadsheet":
            master_names = editor.edit_sheets()
        case "presentation":
            master_names = editor.edit_slides()
        case _:
            editor.edit_section(body, "")
    if styles_root is not None:
        master_editor = _OpenDocumentEditor(package, document, [styles_root], body)
        for master in styles_root.findall("{*}master-styles/{*}master-page"):
            if master_names is None or get_attribute(master, "name") in master_names:
                master_editor.read_master_page(master)


class _OpenDocumentEditor:
    """Edits the XML of one document, resolving style names in `style_roots`."""

    def __init__(self, package: Package, document: PreparedDocument, style_roots: list[Element], body: Element) -> None:
        self._package = package
        self._document = document
        self._body = body
        self._is_spreadsheet = get_local_name(body) == "spreadsheet"
        self._style_elements = {
            get_attribute(style, "name"): style for root in style_roots for style in root.iterfind("*/{*}style")
        }
        self._font_families = {
            get_attribute(face, "name"): get_attribute(face, "font-family")
            for root in style_roots
            for face in root.iterfind("*/{*}font-face")
        }
        self._styles: dict[str | None, _Style] = {}
        self._controls = {get_attribute(control, "id"): control for control in body.iterfind(".//{*}form/*")}

    def edit_sheets(self) -> set[str | None]:
        """Edit the visible sheets, remove the others, and return the names of the master pages in use."""
        master_names: set[str | None] = set()
        for sheet in self._body.findall("{*}table"):
            name = get_attribute(sheet, "name") or ""
            style = self._resolve_style(get_attribute(sheet, "style-name"))
            if style.get("display") == "false":
                self._document.omissions.append(f"the hidden sheet {name!r}")
                replace_element(sheet)
                continue
            self._document.sheet_names.append(name)
            master_names.add(style.get("master-page-name"))
            self._apply_column_properties(sheet)
            self.edit_section(sheet, name)
        return master_names

    def edit_slides(self) -> set[str | None]:
        """Edit the visible slides, remove the others, and return the names of the master pages in use."""
        master_names = set()
        for slide_number, slide in enumerate(self._body.findall("{*}page"), 1):
            slide.addprevious(etree.fromstring(_SLIDE_BREAK_PAGE))
            if self._resolve_style(get_attribute(slide, "style-name")).get("visibility") == "hidden":
                self._document.omissions.append(f"the hidden slide {slide_number}")
                replace_element(slide)
                continue
            master_names.add(get_attribute(slide, "master-page-name"))
            self.edit_section(slide, f"Slide {slide_number}")
        for declaration in self._body.iterchildren("{*}header-decl", "{*}footer-decl", "{*}date-time-decl"):
            self._document.margin_lines.append(declaration.text or "")
        return master_names

    def edit_section(self, section: Element, location: str) -> None:
        self._edit_children(section, runs.RunFormat(), location)
        self._document.texts += [SourceText(text, location) for text in _iterate_paragraphs(section)]

    def read_master_page(self, master: Element) -> None:
        for child in list(master):
            is_placeholder = get_attribute(child, "class") is not None
            if is_placeholder or get_attribute(child, "display") == "false" or get_local_name(child) == "notes":
                master.remove(child)
        for element in list(master.iter("{*}tab", "{*}s", "{*}line-break", "{*}sheet-name", "{*}page-count")):
            replace_element(element, text=" ")
        self._edit_children(master, runs.RunFormat(), "")
        self._document.margin_lines += _iterate_paragraphs(master)

    def _apply_column_properties(self, sheet: Element) -> None:
        """Empty the cells of hidden columns, and give each cell without a style its column's."""
        columns = [
            column
            for column in sheet.iter("{*}table-column")
            for _ in range(min(get_integer(column, "number-columns-repeated", 1), _MAX_COLUMNS))
        ]
        hidden_indexes = {index for index, column in enumerate(columns) if _is_hidden(column)}
        default_styles = [get_attribute(column, "default-cell-style-name") for column in columns]
        if hidden_indexes:
            self._document.omissions.append(HIDDEN_CELLS)

        for row in sheet.iter("{*}table-row"):
            index = 0
            for cell in row:
                repeat_count = get_integer(cell, "number-columns-repeated", 1)
                is_covered = get_local_name(cell) == "covered-table-cell"
                is_hidden = len(cell) > 0 and hidden_indexes.issuperset(range(index, index + repeat_count))
                if len(cell) and (is_covered or is_hidden or _is_blank(cell)):
                    _clear_cell(cell)
                elif len(cell) and index < len(columns) and not get_attribute(cell, "style-name"):
                    cell.set("style-name", default_styles[index] or "")
                index += repeat_count

    def _edit_children(self, parent: Element, run_format: runs.RunFormat, location: str) -> None:
        omissions = self._document.omissions
        if parent.text:
            parent.text = runs.format_run(parent.text, run_format, omissions)
        for child in parent:
            if child.tail:
                child.tail = runs.format_run(child.tail, run_format, omissions)
        for child in list(parent):
            replacement = self._find_replacement(child, location)
            if replacement is not None:
                replace_element(child, text=replacement)
            elif get_local_name(child) == "note":  # its anchor is a superscript, but its text is not
                self._edit_children(child, runs.RunFormat(is_hidden=run_format.is_hidden), location)
            else:
                self._edit_children(child, self._apply_style(child, run_format), location)

    def _find_replacement(self, element: Element, location: str) -> str | None:
        """Return the text that replaces `element`, or None if the element is kept."""
        omissions = _list_omissions(element)
        if omissions is not None:
            self._document.omissions += omissions
            return ""

        match get_local_name(element):
            case "ruby":
                return "{}({})".format(*("".join(part.itertext()) for part in element))
            case "fieldmark":
                return _format_fieldmark(element)
            case "control":
                text = _format_control(self._controls.get(get_attribute(element, "control")))
                if next(element.iterancestors(*_PARAGRAPHS), None) is not None:
                    return text
                self._document.texts.append(SourceText("", location, text))
                return ""
            case "frame":
                self._inspect_frame(element, location)
        return None

    def _inspect_frame(self, frame: Element, location: str) -> None:
        content = next(iter(frame), None)  # any later image is only a preview of it
        match "" if content is None else get_local_name(content):
            case "image":
                self._document.omissions.append(PICTURES)
            case "object" | "object-ole" | "plugin" | "applet" | "floating-frame":
                directory = (get_attribute(content, "href") or "").removeprefix("./").rstrip("/")
                root = self._package.get_root(f"{directory}/content.xml")
                if root is not None and get_local_name(root) == "math":
                    self._document.equation_count += 1
                elif root is not None and root.find("{*}body/{*}chart") is not None:
                    self._document.charts.append(_read_chart(root, location))
                else:
                    self._document.omissions.append(EMBEDDED_OBJECTS)

    def _apply_style(self, element: Element, run_format: runs.RunFormat) -> runs.RunFormat:
        is_text_container = str(element.tag).startswith(_TEXT_NAMESPACE) or get_local_name(element) == "table-cell"
        style = self._resolve_style(get_attribute(element, "style-name")) if is_text_container else {}
        if not style:
            return run_format

        if font := style.get("font-name") or style.get("font-family"):
            run_format = replace(run_format, font=self._font_families.get(font) or font)
        if offset := re.match(r"super|sub|-?[\d.]+", style.get("text-position", "")):
            percent = {"super": "33", "sub": "-33"}.get(offset[0], offset[0])
            run_format = replace(run_format, position=runs.Position.from_offset(float(percent)))
        if "display" in style:
            run_format = replace(run_format, is_hidden=style["display"] == "none")
        line_through = {style.get("text-line-through-style"), style.get("text-line-through-type")} - {None}
        if line_through and self._is_spreadsheet:
            run_format = replace(run_format, is_struck="none" not in line_through)
        return run_format

    def _resolve_style(self, name: str | None) -> _Style:
        """Return a style's properties by local name, with those that it inherits."""
        if name not in self._styles:
            properties: _Style = {}
            element = self._style_elements.get(name) if name else None
            for _ in range(_MAX_STYLE_DEPTH):
                if element is None:
                    break
                attributes = (attribute for part in (element, *element) for attribute in part.items())
                properties = {str(key).rpartition("}")[2]: str(value) for key, value in attributes} | properties
                element = self._style_elements.get(get_attribute(element, "parent-style-name") or "")
            self._styles[name] = properties
        return self._styles[name]


def _is_blank(cell: Element) -> bool:
    """Return whether `cell` has only empty paragraphs, as when its number format hides its value."""
    return all(child.tag in _PARAGRAPHS and not child.text and not len(child) for child in cell)


def _clear_cell(cell: Element) -> None:
    """Remove a cell's paragraphs, and the value attributes that anydoc would use in their absence."""
    del cell[:]
    for name in list(cell.attrib):
        if "value" in str(name).rpartition("}")[2]:
            del cell.attrib[name]


def _list_omissions(element: Element) -> list[str] | None:
    """Return the omissions to report for an element that is removed, or None if the element is kept."""
    match get_local_name(element):
        case "annotation":
            return ["comments"]
        case "tracked-changes":
            return ["tracked deletions"] if element.find(".//{*}deletion") is not None else []
        case "notes":
            return [SPEAKER_NOTES] if any(map(_is_speaker_note, element)) else []
        case "table-row" if _is_hidden(element):
            return [HIDDEN_CELLS]
        case "section" if get_attribute(element, "display") == "none":
            return [HIDDEN_TEXT]
        case "hidden-text" if get_attribute(element, "is-hidden") == "true":
            return [HIDDEN_TEXT]
        case name if name.endswith("-source") or name == "page-number":  # such as the template of an index
            return []
    return None


def _is_hidden(row_or_column: Element) -> bool:
    return get_attribute(row_or_column, "visibility") in ("collapse", "filter")


def _is_speaker_note(frame: Element) -> bool:
    return get_attribute(frame, "class") == "notes" and bool("".join(frame.itertext()).strip())


def _iterate_paragraphs(section: Element) -> Iterator[str]:
    return ("".join(_iterate_own_text(paragraph)) for paragraph in section.iter(*_PARAGRAPHS))


def _iterate_own_text(element: Element) -> Iterator[str]:
    yield element.text or ""
    for child in element:
        is_text_field = str(child.tag) == f"{_TEXT_NAMESPACE}title"
        if is_text_field or get_local_name(child) not in _NOT_PARAGRAPH_TEXT:
            yield from _iterate_own_text(child)
        yield child.tail or ""


def _format_fieldmark(fieldmark: Element) -> str:
    """Return the text of one of Word's form fields, as LibreOffice stores it."""
    parameters = [
        (get_attribute(parameter, "name"), get_attribute(parameter, "value") or "") for parameter in fieldmark
    ]
    options = [value for name, value in parameters if name == "Dropdown_ListEntry"]
    values = dict(parameters)
    selected_index = int(values.get("Dropdown_Selected") or values.get("Checkbox_Checked") == "true")
    return runs.format_field((get_attribute(fieldmark, "type") or "").rpartition(".")[2], selected_index, options)


def _format_control(control: Element | None) -> str:
    if control is None or get_local_name(control) in ("password", "hidden"):
        return ""
    label = get_attribute(control, "label") or ""
    if get_local_name(control) in ("checkbox", "radio"):
        state = get_attribute(control, "current-state") or get_attribute(control, "current-selected")
        return f"{symbols.format_checkbox(state in ('checked', 'true'))} {label}"
    selected_options = [option for option in control if get_attribute(option, "current-selected") == "true"]
    selection = ", ".join(get_attribute(option, "label") or "" for option in selected_options)
    return get_attribute(control, "current-value") or selection or label or get_attribute(control, "value") or ""


def _read_chart(root: Element, location: str) -> Chart:
    titles = ["".join(title.itertext()) for title in root.iter("{*}title", "{*}subtitle")]
    rows = ["; ".join(cell.findtext("{*}p") or "" for cell in row) for row in root.iter("{*}table-row")]
    return Chart("\n".join([f"Chart: {'; '.join(titles)}".removesuffix(": "), *rows]), (), location)

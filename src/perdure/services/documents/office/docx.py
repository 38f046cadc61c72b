"""Preprocesses a .docx file so that its text runs contain exactly the displayed text."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from lxml import etree

from perdure.services.documents import symbols
from perdure.services.documents.office import ooxml, runs
from perdure.services.documents.office.loss_check import PreparedDocument, SourceText
from perdure.services.documents.office.ooxml import get_property, is_true
from perdure.services.documents.office.package import (
    Element,
    Package,
    get_attribute,
    get_integer,
    get_local_name,
    replace_element,
)
from perdure.services.documents.results import (
    HIDDEN_TEXT,
)

_MAX_STYLE_DEPTH = 8
_WRAPPERS = ("{*}sdt", "{*}customXml", "{*}smartTag", "{*}dir", "{*}bdo", "{*}moveTo", "{*}ins")
_MEANINGFUL_BULLETS = ("☐", "☑", "☒", "✓", "✗")
# The children of a run that anydoc extracts, or that display nothing. Any other child is reported as an omission.
_KNOWN_RUN_CHILDREN = frozenset(
    """
    annotationRef br commentReference continuationSeparator cr delInstrText delText drawing endnoteRef endnoteReference
    fldChar footnoteRef footnoteReference instrText lastRenderedPageBreak object pgNum pict ptab rPr separator
    softHyphen t tab
    """.split()  # noqa: SIM905
)


@dataclass
class _Field:
    form_data: Element | None
    instruction: str = ""
    has_result: bool = False


@dataclass
class _Definitions:
    styles: dict[str | None, Element] = field(default_factory=dict)  # by id
    bullets: dict[tuple[str | None, str | None], str] = field(default_factory=dict)  # by list id and level


def prepare_docx(package: Package, main_part: str, document: PreparedDocument) -> None:
    """Edit the body, notes, headers and footers in `package`, and add their content to `document`."""
    definitions = _read_definitions(package, main_part)
    body_parts = package.list_related_parts("", "officeDocument")
    body_parts += package.list_related_parts(main_part, "footnotes", "endnotes")
    for name, root in body_parts:
        _edit_part(root, definitions, document.omissions)
        document.texts += map(SourceText, ooxml.list_paragraphs(root))
        document.texts += map(SourceText, _list_word_art(root))
        document.equation_count += ooxml.count_equations(root)
        ooxml.inspect_related_parts(package, name, "", document)
    for name, root in package.list_related_parts(main_part, "header", "footer"):
        _edit_part(root, definitions, document.omissions)
        for tab in list(root.iter("{*}tab", "{*}ptab", "{*}br")):
            if get_local_name(next(tab.iterancestors())) == "r":
                _replace_with_text(tab, " ")
        document.margin_lines += [*ooxml.list_paragraphs(root), *_list_word_art(root)]
        document.equation_count += ooxml.count_equations(root)
        ooxml.inspect_related_parts(package, name, "", document)


def _read_definitions(package: Package, main_part: str) -> _Definitions:
    definitions = _Definitions()
    for _, styles in package.list_related_parts(main_part, "styles"):
        definitions.styles |= {get_attribute(style, "styleId"): style for style in styles.findall("{*}style")}
    for _, numbering in package.list_related_parts(main_part, "numbering"):
        templates = {
            get_attribute(template, "abstractNumId"): template for template in numbering.findall("{*}abstractNum")
        }
        for numbered_list in numbering.findall("{*}num"):
            template = templates.get(get_property(numbered_list, "abstractNumId"), numbered_list)
            for level in template.findall("{*}lvl"):
                font = get_attribute(level.find("{*}rPr/{*}rFonts"), "ascii")
                bullet = symbols.map_symbols(get_property(level, "lvlText") or "", font)
                if bullet in _MEANINGFUL_BULLETS:
                    definitions.bullets[get_attribute(numbered_list, "numId"), get_attribute(level, "ilvl")] = bullet
    return definitions


def _edit_part(root: Element, definitions: _Definitions, omissions: list[str]) -> None:
    ooxml.resolve_alternatives(root)
    for deletion in list(root.iter("{*}del", "{*}moveFrom")):
        parent = next(deletion.iterancestors())
        deleted_element = next(parent.iterancestors()) if get_local_name(parent) == "trPr" else deletion
        if len(deleted_element):
            omissions.append("tracked deletions")
            replace_element(deleted_element)
    for wrapper in reversed(list(root.iter(*_WRAPPERS))):
        content = wrapper.find("{*}sdtContent")
        children = wrapper if content is None else content
        replace_element(wrapper, [child for child in children if not get_local_name(child).endswith("Pr")])
    _add_field_results(root)
    for run in list(root.iter(f"{{{etree.QName(root).namespace}}}r")):
        _edit_run(run, definitions.styles, omissions)
    if definitions.bullets:
        _add_bullets(root, definitions.bullets)


def _add_bullets(root: Element, bullets: dict[tuple[str | None, str | None], str]) -> None:
    """Insert each bullet that has a meaning, such as a checked box, as the first run of its paragraph."""
    for numbering in root.iterfind(".//{*}p/{*}pPr/{*}numPr"):
        bullet = bullets.get((get_property(numbering, "numId"), get_property(numbering, "ilvl") or "0"))
        if bullet:
            next(numbering.iterancestors()).addnext(_build_run(numbering, f"{bullet} "))


def _add_field_results(root: Element) -> None:
    """Add a run after each field that Word computes when it shows the document, such as a checkbox."""
    open_fields: list[_Field] = []
    for element in list(root.iter("{*}fldChar", "{*}instrText", "{*}t", "{*}fldSimple")):
        match get_local_name(element), get_attribute(element, "fldCharType"):
            case "fldSimple", _ if not ooxml.list_paragraphs(element):
                element.addnext(_build_run(element, runs.format_field(get_attribute(element, "instr") or "")))
            case "fldChar", "begin":
                open_fields.append(_Field(element.find("{*}ffData")))
            case "instrText", _ if open_fields:
                open_fields[-1].instruction += element.text or ""
            case "t", _ if open_fields and element.text:
                open_fields[-1].has_result = True
            case "fldChar", "end" if open_fields:
                closed_field = open_fields.pop()
                text = "" if closed_field.has_result else _format_field(closed_field)
                if text:
                    next(element.iterancestors()).addnext(_build_run(element, text))


def _format_field(word_field: _Field) -> str:
    form_data = word_field.form_data
    if form_data is None:
        return runs.format_field(word_field.instruction)

    checkbox = form_data.find("{*}checkBox")
    if checkbox is not None:
        return symbols.format_checkbox(is_true(get_property(checkbox, "checked") or get_property(checkbox, "default")))

    drop_down = form_data.find("{*}ddList")
    if drop_down is not None:
        options = [get_attribute(entry, "val") or "" for entry in drop_down.findall("{*}listEntry")]
        default_index = get_integer(drop_down.find("{*}default"), "val")
        selected_index = get_integer(drop_down.find("{*}result"), "val", default_index)
        return runs.format_field(word_field.instruction, selected_index, options)
    return runs.format_field(word_field.instruction)


def _edit_run(run: Element, styles: dict[str | None, Element], omissions: list[str]) -> None:
    run_format = _resolve_format(run, styles)
    for child in list(run):
        match get_local_name(child):
            case "t":
                child.text = runs.format_run(child.text or "", run_format, omissions)
            case "noBreakHyphen":
                _replace_with_text(child, runs.format_run(runs.NON_BREAKING_HYPHEN, run_format, omissions))
            case "sym":
                code = int(get_attribute(child, "char") or "20", 16)
                symbol = runs.format_symbol(code, get_attribute(child, "font") or "")
                symbol_format = runs.RunFormat(position=run_format.position, is_hidden=run_format.is_hidden)
                _replace_with_text(child, runs.format_run(symbol, symbol_format, omissions))
            case "ruby":
                base_text, annotation = (
                    "".join(text.text or "" for text in child.iterfind(f"{{*}}{name}//{{*}}t"))
                    for name in ("rubyBase", "rt")
                )
                _replace_with_text(child, runs.format_run(f"{base_text}({annotation})", run_format, omissions))
            case "drawing" | "pict" | "object" if run_format.is_hidden:
                omissions.append(HIDDEN_TEXT)
                replace_element(child)
            case name if name and name not in _KNOWN_RUN_CHILDREN:
                omissions.append(f"content of the type {name!r}")


def _resolve_format(run: Element, styles: dict[str | None, Element]) -> runs.RunFormat:
    values: dict[str, str | None] = {}
    for properties in _iterate_run_properties(run, styles):
        for child in properties:
            name = get_local_name(child)
            value = get_attribute(child, "ascii") if name == "rFonts" else get_attribute(child, "val") or "1"
            values[name] = values.get(name) or value
    position = ooxml.POSITIONS.get(values.get("vertAlign") or "", runs.Position.BASELINE)
    offset = values.get("position") or ""
    raised_half_points = int(offset) if offset.isdecimal() else 0
    return runs.RunFormat(values.get("rFonts"), position, raised_half_points, is_hidden=is_true(values.get("vanish")))


def _iterate_run_properties(run: Element, styles: dict[str | None, Element]) -> Iterator[Element]:
    """Yield a run's own properties, then those of its style and of its paragraph's, each with its base styles."""
    own_properties = run.find("{*}rPr")
    if own_properties is not None:
        yield own_properties
    paragraph_properties = next(run.iterancestors("{*}p"), run).find("{*}pPr")
    for style_id in (get_property(own_properties, "rStyle"), get_property(paragraph_properties, "pStyle")):
        for _ in range(_MAX_STYLE_DEPTH):
            style = styles.get(style_id) if style_id else None
            if style is None:
                break
            yield from style.findall("{*}rPr")
            style_id = get_property(style, "basedOn")


def _list_word_art(root: Element) -> list[str]:
    """Return the text of the shapes that Word uses for watermarks."""
    return [path.get("string", "") for path in root.iter("{*}textpath") if path.get("string")]


def _build_text(sibling: Element, text: str) -> Element:
    element = etree.Element(etree.QName(etree.QName(sibling).namespace, "t"))
    element.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
    element.text = text
    return element


def _build_run(sibling: Element, text: str) -> Element:
    """Return a new run, in the namespace of `sibling`."""
    run = etree.Element(etree.QName(etree.QName(sibling).namespace, "r"))
    run.append(_build_text(sibling, text))
    return run


def _replace_with_text(element: Element, text: str) -> None:
    replace_element(element, [_build_text(element, text)])

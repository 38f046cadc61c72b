"""Preprocesses a .pptx file: removes the content that a slide show hides, and marks the start of each slide."""

from lxml import etree

from perdure.services.documents.office import ooxml
from perdure.services.documents.office.loss_check import PreparedDocument, SourceText
from perdure.services.documents.office.package import Element, Package

SLIDE_BREAK = "\ue000slide"  # the text of a title that is inserted at the start of each slide
SPEAKER_NOTES = "the speaker's notes"

_BLANK_SLIDE = f"""<sld xmlns="http://schemas.openxmlformats.org/presentationml/2006/main"
  xmlns:a="http://schemas.openxmlformats.org/drawingml/2006/main"><cSld><spTree><sp>
  <nvSpPr><cNvPr id="99999" name=""/><cNvSpPr/><nvPr><ph type="title"/></nvPr></nvSpPr><spPr/>
  <txBody><a:p><a:r><a:t>{SLIDE_BREAK}</a:t></a:r></a:p></txBody></sp></spTree></cSld></sld>"""


def prepare_pptx(package: Package, main_part: str, document: PreparedDocument) -> None:
    """Edit the slides in `package`, and add their content and that of their layouts and masters to `document`."""
    relationships = package.get_relationships(main_part)
    slide_parts = [
        relationships[relationship_id].target
        for _, presentation in package.list_related_parts("", "officeDocument")
        for slide_id in presentation.findall("{*}sldIdLst/{*}sldId")
        for attribute, relationship_id in slide_id.items()
        if attribute.endswith("}id") and relationship_id in relationships
    ]
    templates: dict[str, Element] = {}
    for slide_number, name in enumerate(slide_parts, 1):
        for _, notes in package.list_related_parts(name, "notesSlide"):
            if any(text.text for text in notes.iterfind(".//{*}r/{*}t")):
                document.omissions.append(SPEAKER_NOTES)
            del notes[:]
        slide = package.get_root(name)
        if slide is None or not ooxml.is_true(slide.get("show", "1")):
            if slide is not None:
                document.omissions.append(f"the hidden slide {slide_number}")
            package.set_root(name, etree.fromstring(_BLANK_SLIDE))
            continue
        _edit_slide(slide, f"Slide {slide_number}", document)
        ooxml.inspect_related_parts(package, name, f"Slide {slide_number}", document)
        templates |= _find_visible_templates(package, name, slide)

    for template in templates.values():
        ooxml.resolve_alternatives(template)
        for placeholder in template.findall(".//{*}nvPr/{*}ph"):  # its text is only a prompt
            del list(placeholder.iterancestors())[2][:]
        ooxml.edit_drawing_text(template, document.omissions)
        document.margin_lines += ooxml.list_paragraphs(template)
        if template.find(".//{*}pic") is not None:
            document.omissions.append(ooxml.PICTURES)


def _edit_slide(slide: Element, location: str, document: PreparedDocument) -> None:
    ooxml.resolve_alternatives(slide)
    for number_field in slide.findall(".//{*}fld[@type='slidenum']"):
        del number_field[:]
    ooxml.edit_drawing_text(slide, document.omissions)
    document.texts += [SourceText(text, location) for text in ooxml.list_paragraphs(slide)]
    document.equation_count += ooxml.count_equations(slide)
    if slide.find(".//{*}contentPart") is not None:
        document.omissions.append("handwriting")

    shapes = slide.find("{*}cSld/{*}spTree")
    if shapes is not None:
        marker_shape = etree.fromstring(_BLANK_SLIDE)[0][0][0]
        shapes.insert(0, marker_shape)


def _find_visible_templates(package: Package, name: str, root: Element) -> dict[str, Element]:
    """Return the layout and the master whose shapes are shown on a slide, by part name."""
    templates = {}
    for relationship_type in ("slideLayout", "slideMaster"):
        related_parts = package.list_related_parts(name, relationship_type)
        if not related_parts or not ooxml.is_true(root.get("showMasterSp", "1")):
            break
        name, root = related_parts[0]
        templates[name] = root
    return templates

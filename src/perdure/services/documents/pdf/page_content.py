"""Reads a page's characters, form fields and annotations with PDFium."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pypdfium2  # type: ignore[import-untyped]
from pypdfium2 import raw as pdfium

from perdure.services.documents import markup, symbols
from perdure.services.documents.pdf.layout import Fragment, is_on_same_line
from perdure.services.documents.results import (
    HIDDEN_TEXT,
)

type Rectangle = tuple[float, float, float, float]  # left, bottom, right, top


_HIDDEN_FLAGS = pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW
_PASSWORD_FIELD_FLAG = 1 << 13
_ANNOTATION_FONT_SIZE = 10
_MAX_RULE_THICKNESS = 3
_MAX_UNMAPPED_SHARE = 0.2
_MAX_CHARACTER_GAP = 0.7  # in multiples of the font size
_GENERATED_HYPHENS = "\x02\ufffe"  # PDFium's codes for a hyphen at the end of a line
_ANNOTATIONS_WITHOUT_CONTENT = (pdfium.FPDF_ANNOT_LINK, pdfium.FPDF_ANNOT_POPUP)
_ANNOTATION_NAMES = {
    pdfium.FPDF_ANNOT_TEXT: "comments",
    pdfium.FPDF_ANNOT_STAMP: "stamps",
    pdfium.FPDF_ANNOT_INK: "handwriting",
    pdfium.FPDF_ANNOT_FILEATTACHMENT: "attached files",
}


@dataclass
class PageContent:
    """Positioned text from a page, and descriptions of the content that has no text."""

    fragments: list[Fragment] = field(default_factory=list)
    omissions: list[str] = field(default_factory=list)


def list_object_bounds(page: pypdfium2.PdfPage, object_type: int) -> list[Rectangle]:
    """Return the bounding box of each page object of the type `object_type`."""
    return [page_object.get_bounds() for page_object in page.get_objects([object_type])]


def count_rules(page: pypdfium2.PdfPage) -> int:
    """Return the number of different heights at which `page` has a horizontal line or the edge of a box."""
    heights: set[int] = set()
    for left, bottom, right, top in list_object_bounds(page, pdfium.FPDF_PAGEOBJ_PATH):
        if right - left > _MAX_RULE_THICKNESS:
            heights |= {round(top)} if top - bottom <= _MAX_RULE_THICKNESS else {round(top), round(bottom)}
    return len(heights)


def has_unmapped_characters(text_page: pypdfium2.PdfTextPage) -> bool:
    """Return whether so many characters have no equivalent in Unicode that the text is unusable."""
    character_count = text_page.count_chars()
    error_count = sum(pdfium.FPDFText_HasUnicodeMapError(text_page, index) == 1 for index in range(character_count))
    return bool(error_count > character_count * _MAX_UNMAPPED_SHARE)


def read_characters(
    page: pypdfium2.PdfPage, text_page: pypdfium2.PdfTextPage, struck_fragments: list[Fragment]
) -> PageContent:
    """Return the text of `page`. Invisible text counts only on top of an image, where it is the result of OCR.

    `struck_fragments` has the positions of the text that is struck out, which PDFium does not detect.
    """
    content = PageContent()
    page_bounds = page.get_bbox()
    image_bounds = [_get_bounds_on_page(image) for image in page.get_objects([pdfium.FPDF_PAGEOBJ_IMAGE])]
    starts_word = True
    for index in range(text_page.count_chars()):
        character = chr(pdfium.FPDFText_GetUnicode(text_page, index))
        if character.isspace():
            if not starts_word:
                content.fragments[-1] = replace(content.fragments[-1], text=f"{content.fragments[-1].text} ")
            starts_word = True
            continue
        box = text_page.get_charbox(index, loose=True)
        render_mode = pdfium.FPDFTextObj_GetTextRenderMode(pdfium.FPDFText_GetTextObject(text_page, index))
        is_invisible = render_mode == pdfium.FPDF_TEXTRENDERMODE_INVISIBLE
        is_ocr = is_invisible and any(_has_overlap(box, bounds) for bounds in image_bounds)
        if (is_invisible and not is_ocr) or not _has_overlap(box, page_bounds):
            content.omissions.append(HIDDEN_TEXT)
            continue
        fragment = _read_character(text_page, index, character, box)
        centre = (fragment.left + fragment.right) / 2
        if any(is_on_same_line(run, fragment) and run.left < centre < run.right for run in struck_fragments):
            fragment = replace(fragment, is_struck=True)
        if content.fragments and _is_adjacent(content.fragments[-1], fragment):
            content.fragments[-1] = _append_character(content.fragments[-1], fragment)
        else:
            content.fragments.append(fragment)
        starts_word = False
    return content


def read_annotations(page: pypdfium2.PdfPage, text_page: pypdfium2.PdfTextPage) -> PageContent:
    """Return the form fields and the annotations that show text, and an omission for each other annotation."""
    content = PageContent()
    for index in range(pdfium.FPDFPage_GetAnnotCount(page)):
        annotation = pdfium.FPDFPage_GetAnnot(page, index)
        subtype = pdfium.FPDFAnnot_GetSubtype(annotation)
        if subtype not in _ANNOTATIONS_WITHOUT_CONTENT and not pdfium.FPDFAnnot_GetFlags(annotation) & _HIDDEN_FLAGS:
            box = pdfium.FS_RECTF()
            pdfium.FPDFAnnot_GetRect(annotation, box)
            comment = _read_string(pdfium.FPDFAnnot_GetStringValue, annotation, b"Contents")
            if subtype == pdfium.FPDF_ANNOT_WIDGET and page.formenv:
                text = _describe_form_field(page.formenv, annotation)
            elif subtype == pdfium.FPDF_ANNOT_FREETEXT and comment:
                text = f"[annotation: {comment}]"
            elif subtype == pdfium.FPDF_ANNOT_STRIKEOUT:
                text = f"[struck out: {text_page.get_text_bounded(box.left, box.bottom, box.right, box.top).strip()}]"
            else:
                text = ""
                content.omissions.append(_ANNOTATION_NAMES.get(subtype, "comments" if comment else "annotations"))
            baseline = max(
                box.top - 1.5 * _ANNOTATION_FONT_SIZE, (box.top + box.bottom - _ANNOTATION_FONT_SIZE) / 2 + 1
            )
            if text:
                content.fragments.append(Fragment(f" {text} ", box.left, box.right, baseline, _ANNOTATION_FONT_SIZE))
        pdfium.FPDFPage_CloseAnnot(annotation)
    return content


def _describe_form_field(form: pypdfium2.PdfFormEnv, widget: object) -> str:
    name = _read_string(pdfium.FPDFAnnot_GetFormFieldAlternateName, form, widget)
    name = name or _read_string(pdfium.FPDFAnnot_GetFormFieldName, form, widget)
    value = _read_string(pdfium.FPDFAnnot_GetFormFieldValue, form, widget)
    is_checked = pdfium.FPDFAnnot_IsChecked(form, widget)
    match pdfium.FPDFAnnot_GetFormFieldType(form, widget):
        case pdfium.FPDF_FORMFIELD_CHECKBOX:
            value = symbols.format_checkbox(is_checked)
        case pdfium.FPDF_FORMFIELD_RADIOBUTTON:
            option = _read_string(pdfium.FPDFAnnot_GetFormFieldExportValue, form, widget)
            value = f"{symbols.format_checkbox(is_checked)} {option}"
        case pdfium.FPDF_FORMFIELD_COMBOBOX | pdfium.FPDF_FORMFIELD_LISTBOX:
            labels = [
                _read_string(pdfium.FPDFAnnot_GetOptionLabel, form, widget, index)
                for index in range(pdfium.FPDFAnnot_GetOptionCount(form, widget))
                if pdfium.FPDFAnnot_IsOptionSelected(form, widget, index)
            ]
            value = ", ".join(labels) or value
        case pdfium.FPDF_FORMFIELD_SIGNATURE:
            value = "a signature field, whose content is left out"
        case pdfium.FPDF_FORMFIELD_PUSHBUTTON:
            value = "a button"
        case _ if pdfium.FPDFAnnot_GetFormFieldFlags(form, widget) & _PASSWORD_FIELD_FLAG:
            value = "*" * len(value)
    return f"[{name}: {value}]"


def _read_string(getter: Callable[..., int], *arguments: object) -> str:
    """Call a PDFium function that writes UTF-16 into a buffer."""
    byte_count = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(byte_count)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(pdfium.FPDF_WCHAR)), byte_count)
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0")


def _read_character(text_page: pypdfium2.PdfTextPage, index: int, character: str, box: Rectangle) -> Fragment:
    """Return one character, in coordinates that are rotated so that it is upright."""
    font_name = ctypes.create_string_buffer(256)
    pdfium.FPDFText_GetFontInfo(text_page, index, font_name, len(font_name), None)
    font = font_name.value.decode(errors="replace")
    if character in _GENERATED_HYPHENS:
        character = "-"
    elif symbols.is_private_symbol(character) or symbols.is_dingbat_font(font):
        character = symbols.map_symbol(character, font)

    origin_x = ctypes.c_double()
    origin_y = ctypes.c_double()
    matrix = pdfium.FS_MATRIX()
    pdfium.FPDFText_GetCharOrigin(text_page, index, origin_x, origin_y)
    pdfium.FPDFText_GetMatrix(text_page, index, matrix)
    font_size = pdfium.FPDFText_GetFontSize(text_page, index) * math.hypot(matrix.c, matrix.d)
    left, bottom, right, top = box
    quarter_turns = round(math.atan2(matrix.b, matrix.a) / (math.pi / 2)) % 4
    match quarter_turns:
        case 1:
            return Fragment(character, bottom, top, -origin_x.value, font_size)
        case 2:
            return Fragment(character, -right, -left, -origin_y.value, font_size)
        case 3:
            return Fragment(character, -top, -bottom, origin_x.value, font_size)
    return Fragment(character, left, right, origin_y.value, font_size)


def _is_adjacent(fragment: Fragment, character: Fragment) -> bool:
    """Return whether `character` is adjacent to `fragment`, on its right or, in right-to-left text, on its left."""
    gap = max(character.left - fragment.right, fragment.left - character.right)
    is_near = is_on_same_line(fragment, character) and gap < fragment.font_size * _MAX_CHARACTER_GAP
    return is_near and fragment.is_struck == character.is_struck


def _append_character(fragment: Fragment, character: Fragment) -> Fragment:
    text = character.text
    offset = character.baseline - fragment.baseline
    if text.isdigit() and character.font_size < 0.85 * fragment.font_size and abs(offset) > 0.05 * fragment.font_size:
        text = markup.format_script(text, is_superscript=offset > 0)
    left = min(fragment.left, character.left)
    return replace(fragment, text=fragment.text + text, left=left, right=max(fragment.right, character.right))


def _get_bounds_on_page(page_object: pypdfium2.PdfObject) -> Rectangle:
    bounds: Rectangle = page_object.get_bounds()
    while page_object := page_object.container:
        bounds = page_object.get_matrix().on_rect(*bounds)
    return bounds


def _has_overlap(box: Rectangle, other_box: Rectangle) -> bool:
    left, bottom, right, top = box
    other_left, other_bottom, other_right, other_top = other_box
    return left <= other_right and other_left <= right and bottom <= other_top and other_bottom <= top

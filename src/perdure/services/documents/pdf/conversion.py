"""Converts a PDF to Markdown.

pdf-inspector finds headings, columns and tables. Each page of its output is checked against PDFium's characters. If it
lost any, split a cell or joined two rows, or if the page has form fields, the page is laid out by position instead.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import pdf_inspector
import pypdfium2  # type: ignore[import-untyped]
from pypdfium2 import raw as pdfium

from perdure.services.documents import markup, symbols
from perdure.services.documents.pdf import layout, page_content
from perdure.services.documents.pdf.layout import Fragment
from perdure.services.documents.results import (
    HIDDEN_TEXT,
    FileText,
    UnreadableFileError,
    build_password_error,
)

# Ligatures, and the radicals to which some fonts map common Chinese characters.
_VARIANT_FORMS = re.compile("[\ufb00-\ufb06\u2e80-\u2fdf]")
_SCRIPT_ELEMENT = re.compile(r"<(sup|sub)>(.*?)</\1>")
# Characters that a converter may drop or replace: spaces, bullets, leaders and hyphens.
_NOT_COMPARED = re.compile(r"[\s\x00-\x1f\ufffe\xad\u200b-\u200f.*_·•‣⁃■-◿➢\-‐-―−]")  # noqa: RUF001
_MAX_LISTED_PAGES = 20
_MARGIN_LINE_COUNT = 2
_NO_TEXT = "blank or in need of OCR"


@dataclass
class _InspectedPage:
    """The output of pdf-inspector for one page."""

    markdown: str = ""
    is_garbled: bool = False  # its fonts seem to have no usable mapping to Unicode
    has_dingbats: bool = False  # pdf-inspector extracts these as letters
    fragments: list[Fragment] = field(default_factory=list)


def convert_pdf(data: bytes) -> FileText:
    """Return one part for each page. Raise `UnreadableFileError` if no page has text."""
    document = open_pdf(data)
    inspected_pages = _inspect_pages(data)
    parts: list[tuple[int | None, str]] = []
    hidden_texts = []
    pages_by_omission: dict[str, list[int]] = defaultdict(list)
    for page_number in range(1, len(document) + 1):
        try:
            page = document[page_number - 1]
        except pypdfium2.PdfiumError:
            parts.append((page_number, ""))
            pages_by_omission["damaged content"].append(page_number)
            continue
        text, omissions = _convert_page(page, inspected_pages[page_number])
        if HIDDEN_TEXT in omissions:
            hidden_texts.append(page.get_textpage().get_text_range())
        page.close()
        parts.append((page_number, _VARIANT_FORMS.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)))
        for omission in dict.fromkeys(omissions):
            pages_by_omission[omission].append(page_number)

    if not any(text.strip() for _, text in parts):
        raise UnreadableFileError("has no text", "if it is a scan, run OCR on it first", len(parts))
    omissions = [_describe_omission(omission, pages) for omission, pages in pages_by_omission.items()]
    omissions += [
        f"the attached file {document.get_attachment(index).get_name()!r}"
        for index in range(document.count_attachments())
    ]
    if document.get_formtype() == pdfium.FORMTYPE_XFA_FULL:
        omissions.append("its XFA form, which only Adobe Reader shows")
    return FileText(parts, omissions, hidden_text="\n".join(hidden_texts))


def open_pdf(data: bytes) -> pypdfium2.PdfDocument:
    """Open `data` with PDFium, with form fields enabled. Raise `UnreadableFileError` if that fails."""
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code == pdfium.FPDF_ERR_PASSWORD:
            raise build_password_error() from None
        raise UnreadableFileError(f"is not a readable PDF ({str(error)[:100]})") from None
    document.init_forms()
    return document


def _inspect_pages(data: bytes) -> dict[int, _InspectedPage]:
    pages: dict[int, _InspectedPage] = defaultdict(_InspectedPage)
    try:
        for page in pdf_inspector.extract_pages_markdown_bytes(data).pages:
            pages[page.page + 1] = _InspectedPage(page.markdown, page.ocr_reason == "suspected_garbled_text")
        for text_item in pdf_inspector.extract_text_with_positions_bytes(data):
            if text_item.item_type == "text":
                text = (
                    markup.format_script(text_item.text, is_superscript=text_item.baseline_shift > 0)
                    if text_item.baseline_shift
                    else text_item.text
                )
                baseline = text_item.y - text_item.baseline_shift
                fragment = Fragment(
                    text,
                    text_item.x,
                    text_item.x + text_item.width,
                    baseline,
                    text_item.font_size,
                    text_item.is_strikeout,
                )
                pages[text_item.page].has_dingbats |= symbols.is_dingbat_font(text_item.font)
                pages[text_item.page].fragments.append(fragment)
    except ValueError:
        pages.clear()  # PDFium repairs more kinds of damage, so its characters are laid out
    return pages


def _convert_page(page: pypdfium2.PdfPage, inspected_page: _InspectedPage) -> tuple[str, list[str]]:
    """Return the text of `page`, and its omissions."""
    text_page = page.get_textpage()
    annotations = page_content.read_annotations(page, text_page)
    omissions = list(annotations.omissions)
    markdown = _replace_formatting_tags(inspected_page.markdown)
    fragments = inspected_page.fragments
    all_text = text_page.get_text_range()
    if markdown:
        markdown = _restore_margins(markdown, layout.group_into_lines(fragments), all_text)

    has_text_off_page = _has_lost_characters(all_text, text_page.get_text_bounded())
    if inspected_page.is_garbled and page_content.has_unmapped_characters(text_page):
        fragments = []
        omissions.append(_NO_TEXT)
    elif has_text_off_page or inspected_page.has_dingbats or _has_lost_characters(all_text, markdown):
        # Reading each character is slow, so it is done only if hidden text must be distinguished from dropped text.
        characters = page_content.read_characters(page, text_page, [run for run in fragments if run.is_struck])
        omissions += characters.omissions
        visible_text = _join_text(characters.fragments)
        if has_text_off_page or _has_lost_characters(visible_text, markdown):
            markdown = ""
        if has_text_off_page or _has_lost_characters(visible_text, _join_text(fragments)):
            fragments = characters.fragments

    lines = layout.group_into_lines([*fragments, *annotations.fragments])
    needs_layout = (
        not markdown
        or annotations.fragments
        or layout.has_split_cells(markdown, lines)
        or layout.has_merged_rows(markdown, lines, page_content.count_rules(page))
    )
    text = layout.format_lines(lines) if needs_layout else markdown
    if not text.strip():
        omissions.append(_NO_TEXT)
    elif page_content.list_object_bounds(page, pdfium.FPDF_PAGEOBJ_IMAGE):
        omissions.append("pictures")
    return text, omissions


def _restore_margins(markdown: str, lines: list[layout.Line], all_text: str) -> str:
    """Restore the running header and the page number, which pdf-inspector drops."""
    lost_characters = _count_characters(all_text) - _count_characters(markdown)
    header: list[str] = []
    footer: list[str] = []
    for margin, margin_lines in ((header, lines[:_MARGIN_LINE_COUNT]), (footer, lines[-_MARGIN_LINE_COUNT:])):
        for cell in (cell for line in margin_lines for cell in line):
            characters = _count_characters(cell.text)
            if characters and characters <= lost_characters:
                lost_characters -= characters
                margin.append(cell.text)
    return "\n\n".join([*header, markdown, *footer])


def _has_lost_characters(source: str, output: str) -> bool:
    return bool(_count_characters(source) - _count_characters(output))


def _count_characters(text: str) -> Counter[str]:
    return Counter(_NOT_COMPARED.sub("", unicodedata.normalize("NFKD", text)))


def _join_text(fragments: list[Fragment]) -> str:
    return "".join(fragment.text for fragment in fragments)


def _replace_formatting_tags(markdown: str) -> str:
    markdown = _SCRIPT_ELEMENT.sub(
        lambda match: markup.format_script(match[2], is_superscript=match[1] == "sup"), markdown
    )
    return re.sub("</?u>", "", re.sub("</?s>", "~~", markdown))


def _describe_omission(omission: str, page_numbers: list[int]) -> str:
    pages = f"page{'s' if len(page_numbers) > 1 else ''} {', '.join(map(str, page_numbers[:_MAX_LISTED_PAGES]))}"
    if len(page_numbers) > _MAX_LISTED_PAGES:
        pages += f" and {len(page_numbers) - _MAX_LISTED_PAGES} more"
    return f"{pages}, {_NO_TEXT}" if omission == _NO_TEXT else f"{omission} on {pages}"

import datetime
import zipfile
from io import BytesIO

import docx
import openpyxl
import pptx
import pytest
from docx.oxml import parse_xml
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.styles import Font

from perdure.services.documents import markup
from perdure.services.documents.office.conversion import convert_csv, convert_document
from perdure.services.documents.results import UnreadableFileError
from tests.support.compound_files import build_compound_file
from tests.support.documents import convert_in_process, read_passages, replace_part, save_to_bytes, split_markdown

REVISION_ATTRIBUTES = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" w:id="1" w:author="a"'


def format_table(*rows):
    header, *body = rows
    return "\n".join(f"| {row} |" for row in (header, " | ".join(["---"] * len(header.split("|"))), *body))


def test_a_word_document_is_converted_as_displayed():
    document = docx.Document()
    document.add_heading("Doses", 1)
    paragraph = document.add_paragraph("#1: 10")
    for text, style in [
        ("3", "superscript"),
        (" mg for ", ""),
        ("30", "strike"),
        (" 14 days", ""),
        ("secret", "hidden"),
    ]:
        font = paragraph.add_run(text).font
        setattr(font, style or "hidden", bool(style))
    paragraph._p.append(parse_xml(f"<w:del {REVISION_ATTRIBUTES}><w:r><w:delText>secret</w:delText></w:r></w:del>"))
    paragraph._p.append(parse_xml(f"<w:ins {REVISION_ATTRIBUTES}><w:r><w:t>.</w:t></w:r></w:ins>"))
    document.add_comment(paragraph.runs[0], "secret")
    document.add_paragraph("Shake it.", style="List Number")
    document.add_heading("Fees", 2)
    grid = document.add_table(3, 3)
    for cell, text in zip(grid._cells, ["Zone", "Size", "Fee", "EU", "S", "5", "", "", "7"], strict=True):
        cell.text = text
    grid.cell(1, 0).merge(grid.cell(2, 0))
    result = convert_in_process(save_to_bytes(document))
    assert split_markdown(result) == [
        ("Doses", "\\#1: 10³ mg for ~~30~~ 14 days.\n\n1. Shake it."),
        ("Doses > Fees", format_table("Zone | Size | Fee", "EU | S | 5", "EU |  | 7")),
    ]
    assert sorted(result.omissions) == ["comments", "hidden text", "tracked deletions"]


def build_workbook():
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    sheet.title = "Rates"
    rich_text = CellRichText("10", TextBlock(InlineFont(vertAlign="superscript"), "3"))
    for row in (
        ["Price list"],
        [],
        ["Zone", "Zip", "Rate", "Fee", "From"],
        ["EU", "00123", 0.15, 19.9, datetime.date(2026, 3, 1)],
        [None, rich_text, None, 7, "=1+1"],
        ["secret"],
    ):
        sheet.append(row)
    sheet["C5"] = "secret"
    sheet["C5"].font = Font(strike=True)
    sheet.merge_cells("A4:A5")
    sheet["C4"].number_format = "0%"
    sheet["D4"].number_format = '"$"0.00'
    sheet.row_dimensions[6].hidden = True
    workbook.create_sheet("Costs").append(["secret", "secret"])
    return workbook


def test_a_workbook_is_converted_as_displayed_and_cited_by_sheet():
    workbook = build_workbook()
    assert [heading for heading, _ in read_passages(save_to_bytes(workbook), ".xlsx")] == ["Rates", "Costs"]
    workbook["Costs"].sheet_state = "hidden"
    result = convert_in_process(save_to_bytes(workbook))
    rows = "Zone | Zip | Rate | Fee | From", "EU | 00123 | 15% | $19.90 | 2026-03-01", "EU | 10³ |  | 7 | "
    assert split_markdown(result) == [("Rates", f"Price list\n\n{format_table(*rows)}")]
    assert [omission.split(",")[0] for omission in sorted(result.omissions)] == [
        *(
            "cells that are struck out",
            "formulas with no saved result",
            "hidden rows or columns",
            "the hidden sheet 'Costs'",
        )
    ]


def test_a_damaged_sheet_is_reported_and_the_others_are_read():
    result = convert_in_process(replace_part(save_to_bytes(build_workbook()), "xl/worksheets/sheet2.xml", "<works"))
    assert split_markdown(result)[0][0] == "Rates"
    assert "the damaged part xl/worksheets/sheet2.xml" in result.omissions


def test_powerpoint_is_cited_by_slide():
    presentation = pptx.Presentation()
    for number, title in enumerate(["Prices", "secret", "", "Damaged", "End"], 1):
        slide = presentation.slides.add_slide(presentation.slide_layouts[1])
        slide.shapes.title.text = title
        slide.placeholders[1].text = f"Point {number}"
    superscript_run = presentation.slides[0].placeholders[1].text_frame.paragraphs[0].add_run()
    superscript_run.text = "99"
    superscript_run.font._rPr.set("baseline", "30000")
    presentation.slides[0].notes_slide.notes_text_frame.text = "secret"
    text_box = presentation.slides[0].shapes.add_textbox(0, 0, 1, 1)
    text_box.text = "secret"
    text_box._element[0][0].set("hidden", "1")
    presentation.slides[1]._element.set("show", "0")
    result = convert_in_process(replace_part(save_to_bytes(presentation), "ppt/slides/slide4.xml", "<sld"))
    assert split_markdown(result) == [
        ("Slide 1 > Prices", "- Point 1⁹⁹"),
        ("Slide 3", "- Point 3"),
        ("Slide 5 > End", "- Point 5"),
    ]
    assert sorted(result.omissions) == [
        "hidden text",
        "the damaged part ppt/slides/slide4.xml",
        "the hidden slide 2",
        "the speaker's notes",
    ]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_csv_keeps_its_values_as_they_are_written(separator):
    text = 'Zone,Zip,Fee\nEU,00123,"5#5\nnet"\n\nUS,,7\n'.replace(",", separator).replace("#", ",")
    assert split_markdown(convert_csv(text.encode())) == [
        (None, format_table("Zone | Zip | Fee", "EU | 00123 | 5,5 net", "US |  | 7"))
    ]


@pytest.mark.parametrize(
    ("rows", "expected_blocks"),
    [
        (
            "Zone,Fee/EU,5/,/US,7/,/Stock,/Item,Count/Tea,3",
            [format_table("Zone | Fee", "EU | 5", "US | 7"), "Stock", format_table("Item | Count", "Tea | 3")],
        ),
        ("Item,Fee/A,1/,/B,Free/C,3", [format_table("Item | Fee", "A | 1", "B | Free", "C | 3")]),
        (
            "Item,Fee,Fee/A,TBD,TBD/B,1,2/C,3,4",
            [format_table("Item | Fee | Fee", "A | TBD | TBD", "B | 1 | 2", "C | 3 | 4")],
        ),
        (
            "Item,*Fee,*Fee/A,TBD,TBD/B,1,2/C,3,4",
            [format_table("Item | Fee | Fee", "A | TBD | TBD", "B | 1 | 2", "C | 3 | 4")],
        ),
        ("Item,*Fee,*Fee/,S,L/B,1,2/C,3,4", [format_table("Item | Fee S | Fee L", "B | 1 | 2", "C | 3 | 4")]),
        ("Who,Fee,/Name,S,L/B,1,2/C,3,4", [format_table("Who Name | Fee S | L", "B | 1 | 2", "C | 3 | 4")]),
        ("Date:,1 May,/#,S,L/B,1,2", ["Date: 1 May", format_table("# | S | L", "B | 1 | 2")]),
        (",S,L/A,yes,no/B,1,2/C,3,4", [format_table(" | S | L", "A | yes | no", "B | 1 | 2", "C | 3 | 4")]),
    ],
)
def test_header_rows_are_distinguished_from_titles_and_data_rows(rows, expected_blocks):
    """A star marks a merged cell."""
    grid = [[markup.Cell(text.lstrip("*"), "*" in text) for text in row.split(",")] for row in rows.split("/")]
    assert markup.format_table(grid, is_sheet=True).split("\n\n") == expected_blocks


def test_a_quotation_mark_inside_an_unquoted_csv_field_is_text():
    assert split_markdown(convert_csv(b'sep=;\nItem;Size\nBolt;2"')) == [
        (None, format_table("Item | Size", 'Bolt | 2"'))
    ]


def test_a_csv_file_with_an_unclosed_quoted_field_is_rejected():
    with pytest.raises(UnreadableFileError, match="never closed"):
        convert_csv(b'Item,Size\n"Bolt,2\nNut,3')


def test_word_styles_and_headers_are_applied_and_markdown_syntax_is_escaped():
    document = docx.Document()
    document.styles.add_style("Note", 1).font.hidden = True
    document.styles.add_style("Aside", 1).base_style = document.styles["Note"]
    document.styles.add_style("Power", 2).font.superscript = True
    document.add_paragraph("secret", style="Aside")
    document.add_paragraph("10").add_run("3", style="Power")
    document.add_paragraph("a ~~~~\n# of items\n```")
    document.add_heading("End", 1)
    document.sections[0].header.paragraphs[0].text = "Valid in 2025"
    document.sections[0].footer.paragraphs[0].text = "Page 1 of 2"
    assert split_markdown(convert_in_process(save_to_bytes(document))) == [
        (None, "Valid in 2025\n\n10³\n\na ~~~~\n\\# of items\n\\```"),
        ("End", "End"),
    ]


def test_an_archive_over_the_uncompressed_size_limit_is_rejected_before_it_is_unpacked(monkeypatch):
    monkeypatch.setattr("perdure.services.documents.office.package.MAX_UNPACKED_BYTES", 2_000_000)
    zip_bomb = replace_part(save_to_bytes(docx.Document()), "word/document.xml", " " * 3_000_000)
    with pytest.raises(UnreadableFileError, match="unpacks to more than 2 MB"):
        convert_in_process(zip_bomb)


def test_an_archive_that_understates_its_size_is_rejected():
    understated_archive = BytesIO()
    with zipfile.ZipFile(understated_archive, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", " " * 3_000_000)
        archive.filelist[0].file_size = 10
    with pytest.raises(UnreadableFileError, match="not a readable Office file"):
        convert_document(understated_archive.getvalue(), "docx")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"junk", "not a readable"),
        (b"", "not a readable"),
        (b"\xd0\xcf\x11\xe0", "not a readable"),
        (save_to_bytes(openpyxl.Workbook())[:500], "not a readable"),
        (build_compound_file({"EncryptionInfo": b"1", "EncryptedPackage": b"2"}), "password"),
    ],
    ids=["text", "empty", "truncated-ole", "truncated-zip", "encrypted"],
)
def test_an_invalid_or_encrypted_package_is_rejected_with_the_cause(data, cause):
    with pytest.raises(UnreadableFileError, match=cause):
        read_passages(data, ".xlsx")

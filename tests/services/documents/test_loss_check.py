"""Recovery or reporting of content that anydoc does not support, and features that LibreOffice cannot render."""

from io import BytesIO

import docx
import openpyxl
import pptx
import pytest
import xlsxwriter
from docx.oxml import parse_xml

from tests.support.documents import convert_in_process, replace_part, save_to_bytes
from tests.support.office_samples import (
    NAMESPACES,
    add_part,
    add_smart_art,
    append_xml,
    build_cell,
    build_content_control,
    build_field,
    build_paragraph,
    build_run,
    build_symbol,
    build_table,
)


def convert_word_xml(*blocks, document=None):
    return convert_in_process(save_to_bytes(append_xml(document or docx.Document(), *blocks)))


def test_a_table_row_in_an_unknown_wrapper_is_recovered_although_its_values_also_occur_elsewhere():
    row = f"<w:tr>{build_cell('Asia')}{build_cell('Yes')}</w:tr>"
    table = build_table(row.replace("Asia", "Europe"), f"<w:futureWrapper>{row}</w:futureWrapper>")
    assert convert_word_xml(table).join_parts().endswith("# Other text\n\nAsia\n\nYes")


def test_an_unknown_element_in_a_run_is_reported():
    result = convert_word_xml(build_paragraph("Due ", "<w:r><w:dayLong/></w:r>"))
    assert result.omissions == ["content of the type 'dayLong'"]


@pytest.mark.parametrize(
    ("relationship_type", "name"),
    [("aFChunk", "an embedded document"), ("oleObject", "embedded objects"), ("model", "content of the type 'model'")],
)
def test_a_part_that_is_not_read_is_reported(relationship_type, name):
    document = docx.Document()
    add_part(document, "/word/extra.bin", "application/octet-stream", f"urn:example/{relationship_type}", b"a")
    assert convert_word_xml(build_paragraph("Text"), document=document).omissions == [name]


def test_smart_art_is_read_once():
    document = docx.Document()
    text = convert_word_xml(build_paragraph(add_smart_art(document, "Order", "Ship")), document=document).join_parts()
    assert [text.count("Order"), text.count("Ship")] == [1, 1]


@pytest.mark.parametrize(
    ("xml", "expected"),
    [
        (build_field('SYMBOL 109 \\f "Symbol" \\s 12'), "µ"),
        (build_field("MACROBUTTON NoMacro Sign here"), "Sign here"),
        (build_field("FORMCHECKBOX", form_data='<w:checkBox><w:default w:val="1"/></w:checkBox>'), "☒"),
        (build_field("FORMCHECKBOX", form_data='<w:checkBox><w:default/><w:checked w:val="0"/></w:checkBox>'), "☐"),
        (build_content_control(build_run("☒"), '<w14:checkbox><w14:checked w14:val="1"/></w14:checkbox>'), "☒"),
        (build_symbol("Wingdings 2", "0052") + build_symbol("Wingdings 2", "F0A3"), "☑☐"),
        (build_symbol("Symbol", "F0A3") + build_symbol("Symbol", "F0B1") + build_symbol("Symbol", "F057"), "≤±Ω"),
        (build_symbol("Webdings", "F021"), "[Webdings symbol 33]"),
        (build_run("30", "<w:dstrike/>"), "~~30~~"),
        (f"<w:moveFrom>{build_run('secret')}</w:moveFrom><w:moveTo>{build_run('Moved')}</w:moveTo>", "Moved"),
    ],
    ids=lambda value: ascii(value[-12:]),
)
def test_a_word_run_is_converted_as_displayed(xml, expected):
    assert convert_word_xml(build_paragraph(xml)).parts[0][1] == expected


def test_a_row_that_a_tracked_change_deletes_is_omitted():
    rows = [f"<w:tr>{build_cell(name)}{build_cell('1')}</w:tr>" for name in ("Kept", "secret")]
    result = convert_word_xml(build_table(rows[0], rows[1].replace("<w:tr>", "<w:tr><w:trPr><w:del/></w:trPr>")))
    assert "secret" not in result.join_parts()
    assert result.omissions == ["tracked deletions"]


def test_a_header_keeps_a_date_its_tab_stops_and_a_watermark():
    document = docx.Document()
    header = document.sections[0].header
    header.paragraphs[0].text = "2026-03-01\t4711"
    watermark = '<w:r><w:pict><v:shape><v:textpath string="DRAFT"/></v:shape></w:pict></w:r>'
    header._element.append(parse_xml(f"<w:p {NAMESPACES}>{watermark}</w:p>"))
    assert convert_in_process(save_to_bytes(document)).join_parts() == "2026-03-01 4711\n\nDRAFT"


def test_a_checklist_keeps_the_boxes_that_are_its_bullets():
    levels = "".join(
        f'<w:abstractNum w:abstractNumId="{list_id}"><w:lvl w:ilvl="0"><w:numFmt w:val="bullet"/>'
        f'<w:lvlText w:val="{bullet}"/><w:rPr><w:rFonts w:ascii="Wingdings"/></w:rPr></w:lvl></w:abstractNum>'
        f'<w:num w:numId="{list_id}"><w:abstractNumId w:val="{list_id}"/></w:num>'
        for list_id, bullet in [(1, "\uf0fe"), (2, "\uf0a8")]
    )
    items = [
        build_paragraph(f'<w:pPr><w:numPr><w:numId w:val="{list_id}"/></w:numPr></w:pPr>', text)
        for list_id, text in [(1, "Signed"), (2, "Paid")]
    ]
    data = save_to_bytes(append_xml(docx.Document(), *items))
    result = convert_in_process(
        replace_part(data, "word/numbering.xml", f"<w:numbering {NAMESPACES}>{levels}</w:numbering>")
    )
    assert result.join_parts().split() == ["-", "☑", "Signed", "-", "☐", "Paid"]


def test_an_equation_on_a_slide_is_read():
    presentation = pptx.Presentation()
    shape = presentation.slides.add_slide(presentation.slide_layouts[6]).shapes.add_textbox(0, 0, 1, 1)
    fraction = "<m:f><m:num><m:r><m:t>a</m:t></m:r></m:num><m:den><m:r><m:t>b</m:t></m:r></m:den></m:f>"
    shape.text_frame.paragraphs[0]._p.append(parse_xml(f"<a14:m {NAMESPACES}><m:oMath>{fraction}</m:oMath></a14:m>"))
    assert "\\frac{a}{b}" in convert_in_process(save_to_bytes(presentation)).join_parts()


def test_the_checkboxes_and_the_hidden_columns_of_a_sheet_are_converted_as_displayed():
    output = BytesIO()
    with xlsxwriter.Workbook(output) as workbook:
        sheet = workbook.add_worksheet("Form")
        sheet.write_row("A1", ["Cover", "secret", "Chosen"])
        sheet.write_row("A2", ["Flood", "secret"])
        sheet.insert_checkbox("C2", True)
        sheet.set_column("B:B", options={"hidden": True})
        sheet.insert_button("E2", {"caption": "secret"})
    control = """<xml xmlns:v="urn:schemas-microsoft-com:vml" xmlns:x="urn:schemas-microsoft-com:office:excel">
        <v:shape><v:textbox><div><font>Fire cover</font></div></v:textbox><x:ClientData ObjectType="Checkbox">
        <x:Anchor>0, 0, 2, 0, 1, 0, 3, 0</x:Anchor><x:Checked>1</x:Checked></x:ClientData></v:shape></xml>"""
    text = convert_in_process(replace_part(output.getvalue(), "xl/drawings/vmlDrawing1.vml", control)).parts[0][1]
    assert "| Flood | TRUE |" in text
    assert "☒ Fire cover (in row 3)" in text
    assert "secret" not in text


def test_a_sheet_with_many_kinds_of_text_loses_none_and_repeats_none():
    workbook = openpyxl.Workbook()
    for value in ["Name", "a\nb", " padded ", "a_x000D_b", "|", "007", "é" * 300]:
        workbook.active.append([value, 1])
    assert "other text" not in convert_in_process(save_to_bytes(workbook)).join_parts()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (r"{\field{\*\fldinst FORMCHECKBOX{\*\formfield{\fftype1\ffres1\ffdefres0}}}{\fldrslt}}", "☒"),
        (r"{\field{\*\fldinst FORMCHECKBOX{\*\formfield{\fftype1\ffres25\ffdefres0}}}{\fldrslt}}", "☐"),
        (r'50 {\field{\*\fldinst SYMBOL 109 \\f "Symbol" \\s 12}{\fldrslt\f1\fs24}}g', "50 µg"),
        (r"{\f1 m}g H\sub 2\nosupersub O \v secret\v0", "µg H₂O"),
        (r"{\f2 \'93\'8c\'8b\'9e} \uc2\u8364\'80\'80 5 \u-10179??\u-8704??", "東京 € 5 😀"),
    ],
)
def test_rtf_from_word_is_converted_as_displayed(source, expected):
    fonts = r"{\fonttbl{\f0 Arial;}{\f1\fcharset2{\*\panose 0505}Symbol;}{\f2\fcharset128 MS Mincho;}}"
    assert convert_in_process(rf"{{\rtf1\ansi\ansicpg1252{fonts}{source}\par}}".encode()).parts[0][1] == expected

"""Word, Excel and PowerPoint documents that use many features. Each feature has words that occur nowhere else."""

from io import BytesIO

import docx
import pptx
import xlsxwriter
from docx.enum.style import WD_STYLE_TYPE
from docx.opc.constants import RELATIONSHIP_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from lxml import etree
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE
from pptx.util import Inches

from tests.support.documents import save_to_bytes
from tests.support.files import build_image

_SCHEMAS = "http://schemas.openxmlformats.org"
NAMESPACES = " ".join(
    f'xmlns:{prefix}="{uri}"'
    for prefix, uri in {
        "w": f"{_SCHEMAS}/wordprocessingml/2006/main",
        "r": f"{_SCHEMAS}/officeDocument/2006/relationships",
        "m": f"{_SCHEMAS}/officeDocument/2006/math",
        "a": f"{_SCHEMAS}/drawingml/2006/main",
        "p": f"{_SCHEMAS}/presentationml/2006/main",
        "c": f"{_SCHEMAS}/drawingml/2006/chart",
        "dgm": f"{_SCHEMAS}/drawingml/2006/diagram",
        "wp": f"{_SCHEMAS}/drawingml/2006/wordprocessingDrawing",
        "mc": f"{_SCHEMAS}/markup-compatibility/2006",
        "wps": "http://schemas.microsoft.com/office/word/2010/wordprocessingShape",
        "w14": "http://schemas.microsoft.com/office/word/2010/wordml",
        "a14": "http://schemas.microsoft.com/office/drawing/2010/main",
        "v": "urn:schemas-microsoft-com:vml",
    }.items()
)
_REVISION = 'w:id="90" w:author="Ann" w:date="2026-01-01T00:00:00Z"'
_FRACTION = (
    "<m:oMath><m:f><m:num><m:r><m:t>71</m:t></m:r></m:num><m:den><m:r><m:t>83</m:t></m:r></m:den></m:f></m:oMath>"
)


def build_run(text, properties=""):
    """Return a `w:r` that has `text` and the run properties XML `properties`."""
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def build_paragraph(*contents):
    """Return a `w:p`. Each of `contents` is XML, or the text of a run."""
    return f"<w:p>{''.join(content if content.startswith('<') else build_run(content) for content in contents)}</w:p>"


def build_symbol(font, code):
    """Return a run with the character of the hexadecimal `code` in a symbol font."""
    return f'<w:r><w:sym w:font="{font}" w:char="{code}"/></w:r>'


def build_field(instruction, result=None, form_data=""):
    """Return the runs of a complex field, with a stored `result` if one is given."""
    form_data = f"<w:ffData>{form_data}</w:ffData>" if form_data else ""
    begin = f'<w:r><w:fldChar w:fldCharType="begin">{form_data}</w:fldChar></w:r>'
    separate = f'<w:r><w:fldChar w:fldCharType="separate"/></w:r>{build_run(result)}' if result else ""
    end = '<w:r><w:fldChar w:fldCharType="end"/></w:r>'
    return f'{begin}<w:r><w:instrText xml:space="preserve"> {instruction} </w:instrText></w:r>{separate}{end}'


def build_content_control(content, properties=""):
    """Wrap the XML `content` in a `w:sdt`."""
    return f"<w:sdt><w:sdtPr>{properties}</w:sdtPr><w:sdtContent>{content}</w:sdtContent></w:sdt>"


def build_cell(text):
    """Return a table cell with one paragraph."""
    return f'<w:tc><w:tcPr><w:tcW w:w="3000" w:type="dxa"/></w:tcPr>{build_paragraph(text)}</w:tc>'


def build_table(*rows):
    """Return a two-column `w:tbl` from the XML of its rows."""
    return (
        f'<w:tbl><w:tblPr/><w:tblGrid><w:gridCol w:w="3000"/><w:gridCol w:w="3000"/></w:tblGrid>{"".join(rows)}</w:tbl>'
    )


def build_drawing(uri, content):
    """Return an inline `w:drawing` whose graphic data has the type `uri`."""
    graphic = f'<a:graphic><a:graphicData uri="{uri}">{content}</a:graphicData></a:graphic>'
    extent = '<wp:extent cx="4000000" cy="2000000"/><wp:docPr id="77" name=""/>'
    return f"<w:drawing><wp:inline>{extent}{graphic}</wp:inline></w:drawing>"


def build_text_box(text):
    """Return a text box as Word saves it: a DrawingML shape, with a VML copy as the fallback."""
    content = f"<w:txbxContent>{build_paragraph(text)}</w:txbxContent>"
    geometry = '<a:xfrm><a:off x="0" y="0"/><a:ext cx="4000000" cy="2000000"/></a:xfrm><a:prstGeom prst="rect"/>'
    shape = (
        f"<wps:wsp><wps:cNvSpPr/><wps:spPr>{geometry}</wps:spPr><wps:txbx>{content}</wps:txbx><wps:bodyPr/></wps:wsp>"
    )
    drawing = build_drawing("http://schemas.microsoft.com/office/word/2010/wordprocessingShape", shape)
    fallback = f"<mc:Fallback><w:pict><v:shape><v:textbox>{content}</v:textbox></v:shape></w:pict></mc:Fallback>"
    choice = f'<mc:Choice Requires="wps">{drawing}</mc:Choice>'
    return f"<w:r><mc:AlternateContent>{choice}{fallback}</mc:AlternateContent></w:r>"


def append_xml(document, *blocks):
    """Append XML blocks to the body of a python-docx document, and return the document."""
    for block in parse_xml(f"<w:body {NAMESPACES}>{''.join(blocks)}</w:body>"):
        document.element.body.sectPr.addprevious(block)
    return document


def add_part(document, name, content_type, relationship_type, content):
    """Add a part to a Word document, and return the id of the relationship to it."""
    data = content if isinstance(content, bytes) else content.encode()
    return document.part.relate_to(Part(PackURI(name), content_type, data, document.part.package), relationship_type)


def add_note(document, kind, text):
    """Add a footnote or an endnote, and return the run that refers to it."""
    separators = "".join(
        f'<w:{kind} w:type="{note_type}" w:id="{note_id}"><w:p><w:r><w:{note_type}/></w:r></w:p></w:{kind}>'
        for note_id, note_type in enumerate(["separator", "continuationSeparator"])
    )
    note = f'<w:{kind} w:id="2">{build_paragraph(f"<w:r><w:{kind}Ref/></w:r>", text)}</w:{kind}>'
    add_part(
        document,
        f"/word/{kind}s.xml",
        f"application/vnd.openxmlformats-officedocument.wordprocessingml.{kind}s+xml",
        f"{_SCHEMAS}/officeDocument/2006/relationships/{kind}s",
        f"<w:{kind}s {NAMESPACES}>{separators}{note}</w:{kind}s>",
    )
    return f'<w:r><w:{kind}Reference w:id="2"/></w:r>'


def add_smart_art(document, *texts):
    """Add the data of a SmartArt diagram, and return the run that shows it."""
    points = "".join(
        f'<dgm:pt modelId="{index}"><dgm:t><a:p><a:r><a:t>{text}</a:t></a:r></a:p></dgm:t></dgm:pt>'
        for index, text in enumerate(texts)
    )
    relationship_id = add_part(
        document,
        "/word/diagrams/data1.xml",
        "application/vnd.openxmlformats-officedocument.drawingml.diagramData+xml",
        RELATIONSHIP_TYPE.DIAGRAM_DATA,
        f"<dgm:dataModel {NAMESPACES}><dgm:ptLst>{points}</dgm:ptLst></dgm:dataModel>",
    )
    reference = f'<dgm:relIds r:dm="{relationship_id}"/>'
    return f"<w:r>{build_drawing(f'{_SCHEMAS}/drawingml/2006/diagram', reference)}</w:r>"


def _build_chart_data():
    chart_data = CategoryChartData()
    chart_data.categories = ["Spring", "Autumn"]
    chart_data.add_series("Turnover", [417, 529])
    return chart_data


def add_chart(document):
    """Add a bar chart, and return the run that shows it."""
    relationship_id = add_part(
        document,
        "/word/charts/chart1.xml",
        "application/vnd.openxmlformats-officedocument.drawingml.chart+xml",
        RELATIONSHIP_TYPE.CHART,
        _build_chart_data().xml_bytes(XL_CHART_TYPE.COLUMN_CLUSTERED),
    )
    reference = f'<c:chart r:id="{relationship_id}"/>'
    return f"<w:r>{build_drawing(f'{_SCHEMAS}/drawingml/2006/chart', reference)}</w:r>"


def build_word_sample():
    """Return a .docx file with symbols, fields, revisions, notes, drawings and content controls."""
    document = docx.Document()
    document.add_heading("Policy", 1)
    document.sections[0].header.paragraphs[0].text = "Letterhead"
    document.sections[0].footer.paragraphs[0].text = "Imprint"
    document.add_comment(document.add_paragraph("Commented").runs[0], "secret")
    document.add_paragraph("Numbered", style="List Number")
    hidden_style = document.styles.add_style("Hidden", WD_STYLE_TYPE.PARAGRAPH)
    hidden_style.font.hidden = True
    document.styles.add_style("Derived", WD_STYLE_TYPE.PARAGRAPH).base_style = hidden_style
    document.add_paragraph("secret", style="Hidden")
    document.add_paragraph("secret", style="Derived")
    document.add_picture(BytesIO(build_image()))
    drop_down = '<w:ddList><w:result w:val="1"/><w:listEntry w:val="Bronze"/><w:listEntry w:val="Gold"/></w:ddList>'
    ruby_parts = f"<w:rt>{build_run('Gloss')}</w:rt><w:rubyBase>{build_run('Base')}</w:rubyBase>"
    ruby = f"<w:r><w:ruby><w:rubyPr/>{ruby_parts}</w:ruby></w:r>"
    append_xml(
        document,
        build_paragraph("Delivery 3", "<w:r><w:noBreakHyphen/></w:r>", "5 days"),
        build_paragraph("Dose 50 ", build_symbol("Symbol", "F06D"), "g"),
        build_paragraph("Limit 60 ", build_run("m", '<w:rFonts w:ascii="Symbol" w:hAnsi="Symbol"/>'), "g"),
        build_paragraph(
            build_symbol("Wingdings", "F0FE"), " Accepted ", build_symbol("Wingdings", "F0A8"), " Declined"
        ),
        build_paragraph("Area 10", build_run("3", '<w:vertAlign w:val="superscript"/>'), " Bäckerei 東京"),
        build_paragraph("Volume 10", build_run("6", '<w:position w:val="8"/>')),
        build_paragraph("Term ", build_run("thirty", "<w:strike/>"), " fourteen", build_run(" secret", "<w:vanish/>")),
        build_paragraph(
            "Left", '<w:r><w:ptab w:relativeTo="margin" w:alignment="right" w:leader="none"/></w:r>', "Right"
        ),
        build_paragraph("Flood ", build_field("FORMCHECKBOX", form_data="<w:checkBox><w:checked/></w:checkBox>")),
        build_paragraph(
            "Fire ", build_field("FORMCHECKBOX", form_data='<w:checkBox><w:default w:val="0"/></w:checkBox>')
        ),
        build_paragraph("Plan ", build_field("FORMDROPDOWN", form_data=drop_down)),
        build_paragraph("Holder ", build_field("FORMTEXT", "Petersen", "<w:textInput/>")),
        build_paragraph("Merged ", build_field("MERGEFIELD City", "Bergen")),
        build_paragraph(f'<w:fldSimple w:instr="QUOTE Simple">{build_run("Simple")}</w:fldSimple>'),
        build_paragraph("Tracked ", f"<w:ins {_REVISION}>{build_run('inserted')}</w:ins>"),
        build_paragraph("Shortened ", f"<w:del {_REVISION}><w:r><w:delText>secret</w:delText></w:r></w:del>"),
        build_paragraph(f'<w:smartTag w:element="city">{build_run("Tagged")}</w:smartTag>'),
        build_paragraph(f'<w:dir w:val="ltr">{build_run("Directed")}</w:dir>'),
        build_paragraph("Control ", build_content_control(build_run("Chosen"))),
        build_paragraph(
            "Noted", add_note(document, "footnote", "Footnoted"), add_note(document, "endnote", "Endnoted")
        ),
        build_paragraph("Ratio ", _FRACTION),
        build_paragraph(ruby),
        build_paragraph(build_text_box("Boxed")),
        build_paragraph(add_chart(document)),
        build_table(
            f"<w:tr>{build_cell('Zone')}{build_cell('Fee')}</w:tr>",
            build_content_control(f"<w:tr>{build_cell('Europe')}{build_cell('11')}</w:tr>"),
            f"<w:tr>{build_cell('Asia')}{build_content_control(build_cell('22'))}</w:tr>",
        ),
        build_paragraph("End"),
    )
    return save_to_bytes(document)


def build_excel_sample():
    """Return an .xlsx file with number formats, rich text, drawings and hidden content."""
    output = BytesIO()
    with xlsxwriter.Workbook(output, {"in_memory": True}) as workbook:
        sheet = workbook.add_worksheet("Rates")
        sheet.set_column(0, 3, 20)
        sheet.set_header('&LLetterhead&R&"Arial,Bold"&12Draft')
        sheet.set_footer("&CImprint")
        sheet.write_row("A1", ["Item", "Value"])
        sheet.write_column("A2", ["Rate", "Fee", "Date", "Dose", "Area", "Sum", "Flood", "Term", "Bäckerei"])
        sheet.write("B2", 0.15, workbook.add_format({"num_format": "0%"}))
        sheet.write("B3", 1204.5, workbook.add_format({"num_format": '#,##0.00 "EUR"'}))
        sheet.write("B4", 46082, workbook.add_format({"num_format": "yyyy-mm-dd"}))
        sheet.write_rich_string("B5", "50 ", workbook.add_format({"font_name": "Symbol"}), "m", "g")
        sheet.write_rich_string("B6", "10", workbook.add_format({"font_script": 1}), "3")
        sheet.write_formula("B7", "=400+17", None, 417)
        sheet.write("B8", "\xfe", workbook.add_format({"font_name": "Wingdings"}))
        sheet.write_rich_string("B9", workbook.add_format({"font_strikeout": True}), "thirty", " fourteen")
        sheet.write("B10", "Cancelled", workbook.add_format({"font_strikeout": True}))
        sheet.write("B12", 987654, workbook.add_format({"num_format": ";;;"}))
        sheet.write("A11", "secret")
        sheet.set_row(10, options={"hidden": True})
        sheet.write_comment("A1", "secret")
        sheet.insert_textbox("A13", "Boxed")
        sheet.insert_image("C13", "logo.png", {"image_data": BytesIO(build_image())})
        chart = workbook.add_chart({"type": "column"})
        chart.add_series({"name": "Turnover", "categories": "=Rates!$A$7:$A$7", "values": "=Rates!$B$7:$B$7"})
        chart.set_title({"name": "Charted"})
        sheet.insert_chart("A21", chart)
        hidden_sheet = workbook.add_worksheet("Costs")
        hidden_sheet.write("A1", "secret")
        hidden_sheet.hide()
    return output.getvalue()


def build_powerpoint_sample():
    """Return a .pptx file with symbols, a table, a chart, notes and a hidden slide."""
    presentation = pptx.Presentation()
    layout = presentation.slide_layouts[5]
    first_slide, hidden_slide, last_slide = (presentation.slides.add_slide(layout) for _ in range(3))

    def add_text_box(shapes, row, *texts):
        paragraph = shapes.add_textbox(Inches(1), Inches(1.5 + row / 2), Inches(6), Inches(0.4)).text_frame.paragraphs[
            0
        ]
        for text in texts:
            paragraph.add_run().text = text
        return paragraph.runs

    first_slide.shapes.title.text = "Launch"
    add_text_box(first_slide.shapes, 0, "Dose 50 ", "m", "g")[1].font.name = "Symbol"
    symbol_properties = add_text_box(first_slide.shapes, 1, "\uf0fe", " Accepted")[0].font._rPr
    etree.SubElement(symbol_properties, f"{{{_SCHEMAS}/drawingml/2006/main}}sym", typeface="Wingdings")
    add_text_box(first_slide.shapes, 2, "Area 10", "3")[1].font._rPr.set("baseline", "30000")
    add_text_box(first_slide.shapes, 3, "Term ", "thirty", " fourteen")[1].font._rPr.set("strike", "sngStrike")
    add_text_box(first_slide.shapes.add_group_shape().shapes, 4, "Grouped Bäckerei")
    table = first_slide.shapes.add_table(2, 2, Inches(1), Inches(5), Inches(6), Inches(1)).table
    for cell, text in zip(table.iter_cells(), ["Zone", "Fee", "Europe", "11"], strict=True):
        cell.text = text
    first_slide.notes_slide.notes_text_frame.text = "secret"
    hidden_slide.shapes.title.text = "secret"
    hidden_slide._element.set("show", "0")
    last_slide.shapes.title.text = "Results"
    last_slide.shapes.add_picture(BytesIO(build_image()), 0, 0)
    chart_frame = last_slide.shapes.add_chart(
        XL_CHART_TYPE.COLUMN_CLUSTERED, Inches(1), Inches(3), Inches(6), Inches(3), _build_chart_data()
    )
    chart_frame.chart.chart_title.text_frame.text = "Charted"
    # A shape on the slide master is shown on every slide.
    master_shape = last_slide.shapes.add_textbox(Inches(1), Inches(7), Inches(6), Inches(0.4))
    master_shape.text = "Imprint"
    presentation.slide_master.shapes._spTree.append(master_shape._element)
    return save_to_bytes(presentation)

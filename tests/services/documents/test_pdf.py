import pytest

from perdure.services.documents.results import UnreadableFileError
from tests.support.documents import convert_in_process

IMAGE = "q 612 0 0 792 0 0 cm /Scan Do Q"


def build_pdf(*operations, annotations=()):
    """Return a PDF of one page. The widgets among `annotations` are the fields of its form."""
    content = "\n".join(operations)
    references = [f"{8 + index} 0 R" for index in range(len(annotations))]
    fields = [reference for reference, body in zip(references, annotations, strict=True) if "/Widget" in body]
    form = f"/AcroForm << /Fields [{' '.join(fields)}] >>" if fields else ""
    resources = "/Font << /Text 5 0 R /Dingbats 6 0 R >>" + (" /XObject << /Scan 7 0 R >>" if IMAGE in content else "")
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {form} >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Contents 4 0 R /Resources << {resources} >>"
        f" /Annots [{' '.join(references)}] >>",
        f"<< /Length {len(content)} >>\nstream\n{content}\nendstream",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
        "<< /Type /Font /Subtype /TrueType /BaseFont /Wingdings-Regular /Encoding /WinAnsiEncoding"
        " /FirstChar 168 /LastChar 254 /Widths [" + "800 " * 87 + "] >>",
        "<< /Subtype /Image /Width 1 /Height 1 /ColorSpace /DeviceGray /BitsPerComponent 8 /Length 1 >>\n"
        "stream\nz\nendstream",
        *(f"<< /Type /Annot /P 3 0 R {body} >>" for body in annotations),
    ]
    source = "%PDF-1.7\n"
    cross_references = ""
    for number, body in enumerate(objects, 1):
        cross_references += f"{len(source):010} 00000 n \n"
        source += f"{number} 0 obj\n{body}\nendobj\n"
    size = len(objects) + 1
    trailer = f"trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{len(source)}\n%%EOF"
    return f"{source}xref\n0 {size}\n0000000000 65535 f \n{cross_references}{trailer}".encode()


def draw_text(x, y, text, font="Text", is_invisible=False):
    return f"BT /{font} 11 Tf {3 if is_invisible else 0} Tr {x} {y} Td ({text}) Tj ET"


def draw_table(rows, **options):
    return [
        draw_text(72 + 120 * column_index, 700 - 16 * row_index, text, **options)
        for row_index, row in enumerate(rows)
        for column_index, text in enumerate(row)
        if text
    ]


def parse_table(result):
    lines = [line for line in result.parts[0][1].splitlines() if line.startswith("|") and "---" not in line]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def normalize_text(result):
    return " ".join(result.parts[0][1].replace("#", "").split())


@pytest.mark.parametrize(
    "table",
    [
        "Item,Qty,Price/Kettle,2,40.00/Grinder,1,125.00/Filter,10,3.50",
        "Region,Item,Price/Europe,Kettle,40/,Grinder,125/Asia,Kettle,35/,Grinder,110/Africa,Kettle,30",
        "Team,Name,Role/Sales,Ann,Lead/,Bob,Clerk/Legal,Eve,Lead/,Joe,Intern/Audit,Kim,Lead",
        "Item,Debit,Credit,Note/Rent,900,,March/,45,,/Salary,,2500,March/Power,60,,March/Water,25,,March",
        "Day,Item,Qty,Price/Mon,Tea,1,4/,,2,8/Tue,Jam,3,9/,,4,12/Wed,Oil,5,20",
    ],
)
def test_the_rows_of_a_table_without_borders_are_not_merged(table):
    rows = [row.split(",") for row in table.split("/")]
    assert parse_table(convert_in_process(build_pdf(*draw_table(rows)))) == rows


def test_wrapped_cells_of_a_table_with_borders_stay_in_their_row():
    rows = [["Item", "Note"], ["Steel", "Keep it"], ["kettle", "dry"], ["Filter", "Rinse"], ["Lid", "Wipe"]]
    borders = [f"68 {y} m 308 {y} l S" for y in (712, 696, 664, 648, 632)]
    borders += [f"{x} 632 m {x} 712 l S" for x in (68, 188, 308)]
    assert parse_table(convert_in_process(build_pdf(*borders, *draw_table(rows))))[1] == ["Steel kettle", "Keep it dry"]


def test_the_text_layer_of_a_scan_is_read_with_its_tables():
    rows = [["Item", "Qty", "Price"], ["Kettle", "", "40"], ["", "1", "125"]]
    result = convert_in_process(
        build_pdf(IMAGE, draw_text(72, 750, "Invoice 7741", is_invisible=True), *draw_table(rows, is_invisible=True))
    )
    assert result.parts[0][1].startswith("Invoice 7741\n")
    assert parse_table(result) == rows


def test_the_text_layer_of_a_scan_is_read_beside_a_visible_stamp():
    result = convert_in_process(
        build_pdf(IMAGE, draw_text(72, 750, "Received"), draw_text(72, 700, "Total 40", is_invisible=True))
    )
    assert normalize_text(result) == "Received Total 40"


def test_the_text_layer_of_a_rotated_scan_is_read_in_order():
    lines = [
        f"BT /Text 11 Tf 3 Tr 0 1 -1 0 {x} 100 Tm ({text}) Tj ET" for x, text in [(100, "One two"), (114, "three")]
    ]
    assert normalize_text(convert_in_process(build_pdf(IMAGE, *lines))) == "One two three"


def test_two_columns_of_a_scan_are_not_interleaved():
    columns = [[f"{side} column, line {name} of its running text" for name in "abc"] for side in ("Left", "Right")]
    operations = [
        draw_text(50 + 280 * column_index, 700 - 14 * line_index, text, is_invisible=True)
        for column_index, column in enumerate(columns)
        for line_index, text in enumerate(column)
    ]
    assert normalize_text(convert_in_process(build_pdf(IMAGE, *operations))) == " ".join([*columns[0], *columns[1]])


@pytest.mark.parametrize(
    "hidden_operation", [draw_text(72, 600, "secret", is_invisible=True), draw_text(900, 600, "secret")]
)
def test_text_that_is_invisible_or_off_the_page_is_reported_as_omitted(hidden_operation):
    result = convert_in_process(build_pdf(draw_text(72, 700, "Shown."), hidden_operation))
    assert normalize_text(result) == "Shown."
    assert result.omissions == ["hidden text on page 1"]


def test_a_page_keeps_its_headings_and_its_page_number():
    heading = "BT /Text 24 Tf 72 720 Td (Terms) Tj ET"
    body = [draw_text(72, 680 - 14 * index, "Payment is due within thirty days.") for index in range(5)]
    text = convert_in_process(build_pdf(heading, *body, draw_text(300, 30, "7"))).parts[0][1]
    assert text.startswith("# Terms")
    assert text.split()[-1] == "7"


def test_a_scan_without_a_text_layer_is_rejected_with_its_page_count():
    with pytest.raises(UnreadableFileError, match="run OCR") as exception_info:
        convert_in_process(build_pdf(IMAGE))
    assert exception_info.value.scanned_page_count == 1


def test_boxes_in_a_symbol_font_are_read_as_boxes():
    boxes = [draw_text(72, 700, "\\376", "Dingbats"), draw_text(72, 680, "\\250", "Dingbats")]
    result = convert_in_process(build_pdf(*boxes, draw_text(85, 700, "Accepted"), draw_text(85, 680, "Declined")))
    assert normalize_text(result) == "☑ Accepted ☐ Declined"


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ("/FT /Tx /T (f1) /V (Ann Lee)", "[f1: Ann Lee]"),
        ("/FT /Tx /T (f1) /TU (Full name) /V <FEFF004B00FC0068006E>", "[Full name: Kühn]"),
        ("/FT /Tx /T (f1) /Ff 8192 /V (secret)", "[f1: ******]"),
        ("/FT /Btn /T (f1) /V /Yes /AS /Yes /AP << /N << /Yes 4 0 R /Off 4 0 R >> >>", "[f1: ☒]"),
        ("/FT /Btn /T (f1) /V /Off /AS /Off /AP << /N << /Yes 4 0 R /Off 4 0 R >> >>", "[f1: ☐]"),
        ("/FT /Btn /Ff 32768 /T (f1) /V /Gold /AS /Gold /AP << /N << /Gold 4 0 R >> >>", "[f1: ☒ Gold]"),
        ("/FT /Ch /Ff 131072 /T (f1) /Opt [[(1) (Bronze)] [(2) (Gold)]] /V (2)", "[f1: Gold]"),
    ],
)
def test_a_form_field_is_read_beside_its_label(field, expected):
    widget = f"/Subtype /Widget /Rect [110 696 250 712] {field}"
    result = convert_in_process(
        build_pdf(draw_text(72, 700, "Label:"), draw_text(72, 650, "End"), annotations=[widget])
    )
    assert normalize_text(result) == f"Label: {expected} End"


def test_annotations_are_read_or_reported():
    annotations = [
        "/Subtype /FreeText /Rect [72 640 250 660] /Contents (Paid on 3 May)",
        "/Subtype /StrikeOut /Rect [70 696 120 712]",
        "/Subtype /FreeText /F 2 /Rect [72 600 250 620] /Contents (secret)",
        "/Subtype /Text /Rect [300 600 320 620] /Contents (secret)",
        "/Subtype /Stamp /Rect [300 500 400 540]",
        "/Subtype /Link /Rect [300 400 400 440]",
    ]
    result = convert_in_process(build_pdf(draw_text(72, 700, "Total 40"), annotations=annotations))
    assert "[struck out: Total 40]" in normalize_text(result)
    assert normalize_text(result).endswith("[annotation: Paid on 3 May]")
    assert "secret" not in normalize_text(result)
    assert result.omissions == ["comments on page 1", "stamps on page 1"]

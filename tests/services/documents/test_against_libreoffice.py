"""Compares the text of generated documents, in every format, with what LibreOffice renders from them."""

import re
import shutil
import subprocess
import unicodedata

import pypdfium2
import pytest

from perdure.services.documents.results import UnreadableFileError
from tests.support.documents import convert_in_process
from tests.support.office_samples import build_excel_sample, build_powerpoint_sample, build_word_sample

pytestmark = [
    pytest.mark.skipif(not shutil.which("soffice"), reason="LibreOffice is not installed; .ci/run installs it"),
    pytest.mark.timeout(600),
]

WORD_FORMATS = ("docx", "doc", "odt", "rtf")
EXCEL_FORMATS = ("xlsx", "xls", "ods")
POWERPOINT_FORMATS = ("pptx", "ppt", "odp")
FORMATS = (*WORD_FORMATS, *EXCEL_FORMATS, *POWERPOINT_FORMATS)
CHART_WORDS = {"charted", "turnover", "spring", "autumn"}
# For each format, the rendered words that may be missing, by the entry of `omissions` that accounts for them.
WORDS_BY_OMISSION = {
    "doc": {"pictures, drawings or embedded objects": CHART_WORDS | {"71", "83"}},
    "rtf": {"pictures": CHART_WORDS},
    "xlsx": {"cells that are struck out": {"cancelled"}},
    "xls": {"charts": CHART_WORDS},
    "ppt": {"charts or embedded objects": CHART_WORDS},
}
# LibreOffice generates the ticks of an axis and the numbers of notes, and it shows a tracked deletion.
GENERATED_WORDS = re.compile(r"\d?[05]?0|1|i|secret")
# One start of LibreOffice saves every format.
MACRO = """<script:module xmlns:script="http://openoffice.org/2000/script" script:name="Module1"
  script:language="StarBasic">
Sub Export(source, target, filter)
  Dim loading(0) As New com.sun.star.beans.PropertyValue, saving(0) As New com.sun.star.beans.PropertyValue
  loading(0).Name = "Hidden" : loading(0).Value = True
  saving(0).Name = "FilterName" : saving(0).Value = filter
  document = StarDesktop.loadComponentFromURL(source, "_blank", 0, loading())
  document.storeToURL(target, saving())
  document.close(True)
End Sub
Sub Main
{calls}
  StarDesktop.terminate()
End Sub
</script:module>"""
FILTERS = {
    "docx": {"doc": "MS Word 97", "odt": "writer8", "rtf": "Rich Text Format", "docx.pdf": "writer_pdf_Export"},
    "xlsx": {"xls": "MS Excel 97", "ods": "calc8", "xlsx.pdf": "calc_pdf_Export"},
    "pptx": {"ppt": "MS PowerPoint 97", "odp": "impress8", "pptx.pdf": "impress_pdf_Export"},
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """The bytes of each sample, by suffix."""
    directory = tmp_path_factory.mktemp("libreoffice")
    (directory / "sample.docx").write_bytes(build_word_sample())
    (directory / "sample.xlsx").write_bytes(build_excel_sample())
    (directory / "sample.pptx").write_bytes(build_powerpoint_sample())
    command = ["soffice", f"-env:UserInstallation={(directory / 'profile').as_uri()}", "--headless"]
    subprocess.run([*command, "--terminate_after_init"], check=True, capture_output=True)  # creates the profile
    base_url = (directory / "sample").as_uri()
    calls = [
        f'  Export "{base_url}.{source}", "{base_url}.{target}", "{filter_name}"'
        for source, filters in FILTERS.items()
        for target, filter_name in filters.items()
    ]
    (directory / "profile/user/basic/Standard/Module1.xba").write_text(MACRO.format(calls="\n".join(calls)))
    subprocess.run([*command, "macro:///Standard.Module1.Main"], check=True, capture_output=True, timeout=500)
    return {path.name.removeprefix("sample."): path.read_bytes() for path in directory.glob("sample.*")}


def find_words(text):
    return set(re.findall(r"[^\W\d_]+|\d+", unicodedata.normalize("NFKC", text).lower()))


def get_original_format(suffix):
    return next(family[0] for family in (WORD_FORMATS, EXCEL_FORMATS, POWERPOINT_FORMATS) if suffix in family)


def extract_rendered_words(pdf_data):
    text = " ".join(page.get_textpage().get_text_range() for page in pypdfium2.PdfDocument(pdf_data))
    # A PDF has the codes of a symbol font, and the next test checks those lines.
    text = re.sub(r"[\uf000-\uf0ff]g?|\bmg\b|þ", " ", text).replace("iEndnoted", "Endnoted")
    return {word for word in find_words(text) if not GENERATED_WORDS.fullmatch(word)}


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_rendered_word_is_read_or_reported_as_omitted(samples, suffix):
    rendered_words = extract_rendered_words(samples[f"{get_original_format(suffix)}.pdf"])
    result = convert_in_process(samples[suffix])
    omitted_words = {
        word for omission in result.omissions for word in WORDS_BY_OMISSION.get(suffix, {}).get(omission, ())
    }
    assert len(rendered_words) > 15
    assert rendered_words - find_words(result.parts[0][1]) - omitted_words == set()


@pytest.mark.parametrize("suffix", FILTERS)
def test_every_word_of_an_exported_pdf_is_read(samples, suffix):
    data = samples[f"{suffix}.pdf"]
    assert (
        extract_rendered_words(data) - find_words(convert_in_process(data).join_parts().replace("iEnd", "End")) == set()
    )


@pytest.mark.parametrize("suffix", FORMATS)
def test_hidden_content_is_not_extracted(samples, suffix):
    text = convert_in_process(samples[suffix]).parts[0][1]
    assert "secret" not in text


@pytest.mark.parametrize("suffix", FORMATS)
def test_no_text_is_extracted_twice(samples, suffix):
    text = convert_in_process(samples[suffix]).parts[0][1]
    assert [text.count(word) for word in ("Imprint", "Dose", "Bäckerei", "Area")] == [1, 1, 1, 1]


@pytest.mark.parametrize("suffix", WORD_FORMATS)
def test_a_word_document_keeps_the_meaning_of_its_symbols_and_fields(samples, suffix):
    result = convert_in_process(samples[suffix])
    lines = [line.strip().replace("\u2011", "-") for line in result.parts[0][1].splitlines()]
    expected_lines = [
        *("Delivery 3-5 days", "Dose 50 µg", "Limit 60 µg", "☑ Accepted ☐ Declined", "Area 10³ Bäckerei 東京"),
        *("Term ~~thirty~~ fourteen", "Fire ☐", "Plan Gold", "1. Numbered", "| Europe | 11 |", "| Asia | 22 |"),
    ]
    expected_lines.append("Volume 10⁶")
    expected_lines += [] if suffix == "rtf" else ["Flood ☒"]  # LibreOffice does not save a checkbox's state in RTF
    assert [line for line in expected_lines if line not in lines] == []
    assert {"comments", "hidden text", "tracked deletions"} < set(result.omissions)


@pytest.mark.parametrize("suffix", EXCEL_FORMATS)
def test_a_workbook_keeps_the_meaning_of_its_formats_and_fonts(samples, suffix):
    result = convert_in_process(samples[suffix])
    rows = ["Rate | 15%", "Fee | 1,204.50 EUR", "Date | 2026-03-01", "Dose | 50 µg", "Area | 10³", "Sum | 417"]
    rows += ["Flood | ☑", "Term | ~~thirty~~ fourteen"]
    assert (
        "## Rates\n\n| Item | Value |\n| --- | --- |\n" + "".join(f"| {row} |\n" for row in rows) in result.parts[0][1]
    )
    assert {"comments", "pictures", "hidden rows or columns", "the hidden sheet 'Costs'"} <= set(result.omissions)


@pytest.mark.parametrize("suffix", EXCEL_FORMATS)
def test_a_value_that_its_number_format_hides_is_not_extracted(samples, suffix):
    assert "987654" not in convert_in_process(samples[suffix]).join_parts()


@pytest.mark.parametrize("suffix", POWERPOINT_FORMATS)
def test_a_presentation_keeps_its_slides_its_symbols_and_its_tables(samples, suffix):
    result = convert_in_process(samples[suffix])
    text = result.parts[0][1]
    assert "# Slide 1\n\n## Launch\n\nDose 50 µg\n\n☑ Accepted\n\nArea 10³" in text
    assert "| Zone | Fee |\n| --- | --- |\n| Europe | 11 |\n\n# Slide 3\n\n## Results" in text
    assert {"pictures", "the hidden slide 2", "the speaker's notes"} <= set(result.omissions)


def test_a_pdf_keeps_the_meaning_of_its_symbols(samples):
    text = convert_in_process(samples["docx.pdf"]).join_parts()
    expected_texts = ["Dose 50 µg", "☑ Accepted ☐ Declined", "Area 10³", "~~thirty~~ fourteen"]
    assert [expected for expected in expected_texts if expected not in text] == []


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_truncated_file_is_read_in_part_or_rejected_with_a_reason(samples, suffix):
    data = samples[suffix]
    try:
        text = convert_in_process(data[: len(data) * 2 // 3]).join_parts()
    except UnreadableFileError as error:
        assert "not a readable" in str(error)
    else:
        assert "Bäckerei" in text

from html import escape

import pytest

from perdure.services.documents import html
from perdure.services.documents.results import UnreadableFileError
from tests.support.documents import split_markdown


def split_html(page):
    return split_markdown(html.convert_html(page.encode()))


def test_headings_lists_and_code_are_kept_and_other_elements_are_dropped():
    page = """<title>t</title><style>p{}</style><nav><a>Home</a></nav><h1>Fees &amp; tax</h1><p>One
        line<script>alert("<p>")</script><ul><li>a<li>b</ul><h2><div>Code</div></h2><pre>  x\n  y</pre>
        <form class="sidebar"><p>In a form.</form>"""
    (first_heading, prose), (second_heading, code) = split_html(page)
    assert first_heading == "Fees & tax"
    assert prose.split() == ["One", "line", "-", "a", "-", "b"]
    assert second_heading == "Fees & tax > Code"
    assert "  x\n  y" in code
    assert code.endswith("In a form.")


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("$19<sup>99</sup>", "$19⁹⁹"),
        ("10<sup>3</sup> mg, 10<sup>-<b>6</b></sup>, H<sub>2</sub>O", "10³ mg, 10⁻⁶, H₂O"),
        ("2<sup>k+1</sup> on the 1<sup>st</sup>", "2^(k+1) on the 1st"),
        ('$19<span style="vertical-align: super">99</span>', "$19⁹⁹"),
        ("<s>30</s> 14 days, <del>a</del>, <strike>b</strike>", "~~30~~ 14 days, ~~a~~, ~~b~~"),
        ('<span style="text-decoration: line-through">30</span> 14', "~~30~~ 14"),
        ('<style>.old { text-decoration: line-through }</style><span class="old">30</span> 14', "~~30~~ 14"),
        ("a_b * c &lt; 5", "a_b * c < 5"),
        ('<?xml version="1.0" encoding="latin-1"?><meta charset="latin-1"><p>café', "café"),
    ],
)
def test_the_meaning_of_markup_is_kept(markup, text):
    assert split_html(markup) == [(None, text)]


@pytest.mark.parametrize(
    "text",
    [
        "a[0] < 3",
        "C:\\[x]\\<y>",
        "`x` &amp; <b>",
        "1. May",
        "2) b",
        "- 5",
        "+ 5",
        "> 5",
        "* note",
        "---",
        "===",
        "AT&T",
    ],
)
@pytest.mark.parametrize(
    "template", ["<p>{}", "<p>a<br>{}", "<h1>{}</h1>", "<ul><li>{}", "<pre>{}</pre>", "<b>a</b>{}"]
)
def test_text_is_not_escaped(text, template):
    [(_, markdown)] = html.convert_html(template.format(escape(text)).encode()).parts
    assert text in markdown
    assert markdown.count("\\") == text.count("\\")


@pytest.mark.parametrize("text", ["```", "# of items", "<!-- a", "<script>"])
def test_text_that_resembles_a_block_does_not_change_the_outline(text):
    assert [heading for heading, _ in split_html(f"<h1>A</h1><p>{escape(text)}<h1>B</h1><p>b")] == ["A", "B"]


@pytest.mark.parametrize(
    "hidden_markup",
    [
        "<div hidden>secret</div>",
        '<div style="color: red; DISPLAY : none"><p>secret</div>',
        '<span style="visibility:hidden">secret</span>',
        "<style>/* a } */ @import 'x'; p::before, #a .b { display: none !important }</style>"
        "<div id=a><i class=b>secret</i></div>",
        "<style>@media screen { .a { display: none } }</style><p class=a>secret",
        "<style><!-- .a { display: none } --></style><p class=a>secret",
        "<!-- secret -->",
        "<template>secret</template><dialog>secret</dialog>",
        "<table><tr hidden><td>secret<td>secret</table>",
    ],
)
def test_invisible_content_is_omitted(hidden_markup):
    visible_markup = (
        '<style>@media print { .screen { display: none } } body { display: none }</style><p class="screen">Shown.</p>'
    )
    assert split_html(f"{visible_markup}{hidden_markup}") == [(None, "Shown.")]


@pytest.mark.parametrize(
    "page",
    [
        '<style>.tab.active { display: block } .tab { display: none }</style><p class="tab active">Shown.',
        '<style>#a { display: none }</style><p id=a style="display: block">Shown.',
        "<style media=print>p { display: none }</style><p>Shown.",
        "<style>p { display: none } @media (min-width: 700px) { p { display: block } }</style><p>Shown.",
        "<html><body></body></html><p>Shown.",
        "<div>" * 700 + "Shown.",
    ],
    ids=lambda page: page[:30],
)
def test_visible_content_is_kept(page):
    text = html.convert_html(page.encode())
    assert split_markdown(text) == [(None, "Shown.")]
    assert text.omissions == []


def test_hidden_text_is_reported():
    assert html.convert_html(b"<p>a<p hidden>b").omissions == ["hidden text"]


def test_a_page_that_is_nested_too_deeply_is_rejected():
    with pytest.raises(UnreadableFileError, match="nested 800 deep"):
        split_html("<div>" * 1100 + "a")


def test_no_row_is_lost_or_shifted_by_its_markup():
    page = """<table><tr><th>A<th>B<th>C<tr style="text-decoration: line-through"><td>1<td>2<td>3
        <tr><td><h3>4</h3><td style="visibility: hidden">5<td>6
        <tr><form><td>7</td><td>8</td><td>9</td></form></table>"""
    assert split_html(page)[0][1].splitlines()[2:] == ["| ~~1~~ | ~~2~~ | ~~3~~ |", "| 4 |  | 6 |", "| 7 | 8 | 9 |"]


def test_merged_and_empty_cells_stay_in_their_columns():
    page = """<table><tr><td><h1>Layout</h1><td><table><caption>Fees</caption>
        <tr><th rowspan=2>Zone<th colspan=2>Fee<tr><th>Small<th>Large
        <tr><td rowspan=0><b>EU</b><td>5<sup>50</sup><td>a|b<tr><td><td>7<tr><td colspan=2>9</table></table>"""
    rows = [
        "Zone | Fee Small | Fee Large",
        "--- | --- | ---",
        "**EU** | 5⁵⁰ | a\\|b",
        "**EU** |  | 7",
        "**EU** | 9 | 9",
    ]
    assert split_html(page) == [("Layout", "Fees\n\n" + "\n".join(f"| {row} |" for row in rows))]


def test_a_table_with_headers_keeps_its_columns_around_a_nested_table():
    page = "<table><tr><th>Zone<th>Fee<tr><td>EU<td><table><tr><td>small<td>5</table></table>"
    assert split_html(page) == [(None, "| Zone | Fee |\n| --- | --- |\n| EU | small; 5 |")]


@pytest.mark.parametrize(
    ("attributes", "expected_labels"),
    [
        ("type=a start=26", ["z", "aa"]),
        ("type=I start=49", ["XLIX", "L"]),
        ("style='list-style-type: lower-roman'", ["i", "ii"]),
        ("reversed", ["2", "1"]),
    ],
)
def test_list_items_keep_their_displayed_labels(attributes, expected_labels):
    [(_, text)] = split_html(f"<ol {attributes}><li>Rent<li>Deposit</ol>")
    assert text == "- ({}) Rent\n- ({}) Deposit".format(*expected_labels)


def test_a_small_page_that_spans_millions_of_cells_is_rejected(monkeypatch):
    monkeypatch.setattr(html, "MAX_CELLS", 10_000)
    with pytest.raises(UnreadableFileError, match="more than 10,000 cells"):
        split_html("<table>" + "<tr><td colspan=999999999 rowspan=999999999>x<td>y" * 50)


@pytest.mark.parametrize("page", ["", " \n", "<!-- -->", "<html hidden></html>"])
def test_an_empty_page_has_no_passage(page):
    assert split_html(page) == []


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("<input type=checkbox checked>Flood <input type=checkbox>Fire", "☒ Flood ☐ Fire"),
        ("<input type=radio>No <input type=radio checked>Yes", "☐ No ☒ Yes"),
        ("Plan <select><option>Bronze<option selected>Gold</select>", "Plan [Gold]"),
        ("Name <input value=Ann><input type=hidden value=secret><input type=password value=secret>", "Name [Ann]"),
        ('50 <span style="font-family: Symbol"><b>m</b></span>g', "50 **µ**g"),
        ('<font face="Wingdings">&#254;</font> Accepted', "☑ Accepted"),
    ],
)
def test_form_controls_and_symbol_fonts_are_converted_as_displayed(markup, text):
    assert split_html(markup) == [(None, text)]


def test_elements_that_are_removed_are_reported():
    text = html.convert_html(b"<nav>Home</nav><svg><text>Plan</text></svg><embed src=a.swf><img src=a.png><p>Shown.")
    assert text.omissions == ["navigation", "drawings", "the pages or objects that it embeds", "pictures"]
    assert "Shown." in text.parts[0][1]


def test_text_that_the_converter_drops_is_appended():
    page = "<table><tr><th>A<th>B<tr><td>1<td>2</td><p>Stray note</p></tr></table><p>End"
    assert split_html(page)[-1] == ("Other text", "Stray note")

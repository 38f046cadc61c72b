import pytest

from perdure.services.documents import markdown, reader
from perdure.services.documents.formats import detect_file_type
from perdure.services.documents.results import UnreadableFileError
from tests.support.documents import build_pdf, read_passages, split_markdown

FRENCH = "Le café coûte 3 € et la crème brûlée est à moitié prix."
CHINESE = "退货政策\uff1a收到商品后三十天内可以申请退货。退款将在五个工作日内退回原支付方式。"
TAIWANESE = "退貨政策\uff1a收到商品後三十天內可以申請退貨。退款將在五個工作日內退回原支付方式。"
JAPANESE = "商品の到着から三十日以内であれば返品できます。返金には五営業日ほどかかります。"
KOREAN = "상품을 받은 후 삼십 일 이내에 반품할 수 있습니다. 환불은 영업일 기준으로 오 일이 걸립니다."
RUSSIAN = "Товар можно вернуть в течение тридцати дней после получения. Деньги придут через пять дней."
POLISH = "Towar można zwrócić w ciągu trzydziestu dni. Pieniądze wrócą w ciągu pięciu dni, a przesyłka jest bezpłatna."


def read_with_suffix(data, suffix):
    return reader.read_file(data, detect_file_type(data, suffix))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((FRENCH, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        *((CHINESE, name) for name in ("utf-8", "utf-16")),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_unicode_file_decodes_identically_in_every_encoding_and_newline_style(text, encoding, newline):
    assert read_passages(f"# FAQ{newline}{newline}{text}{newline}".encode(encoding), ".md") == [("FAQ", text)]


def test_non_breaking_spaces_and_ansi_colors_are_normalized():
    assert read_passages("#\xa0Fees\n\x1b[32m5\xa0euros\x1b[0m", ".md") == [("Fees", "5 euros")]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((FRENCH, "cp1252"), (CHINESE, "gbk"), (TAIWANESE, "big5"), (JAPANESE, "cp932")),
        *((KOREAN, "cp949"), (RUSSIAN, "cp1251"), (POLISH, "cp1250"), (FRENCH, "utf-16-le")),
    ],
)
def test_a_legacy_encoding_is_detected_and_a_declared_one_is_ignored_for_unicode_files(text, encoding):
    assert read_passages(text.encode(encoding), ".txt") == [(None, text)]
    for file_encoding in (encoding, "utf-8", "utf-16"):
        assert read_passages(text.encode(file_encoding), ".txt", encoding) == [(None, text)]


def test_a_file_that_is_invalid_in_the_declared_encoding_is_rejected():
    with pytest.raises(UnreadableFileError, match="is not valid ascii"):
        read_passages(FRENCH.encode("cp1252"), ".txt", "ascii")


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("A <!-- b\nc --> d", "A  d"),
        ("A\n\n<!-- b\n\n# c -->\nd", "A\n\n\nd"),
        ("A\n\n[//]: # (b)\n", "A\n\n\n"),
        ("- ```\n  a\n  ```\n\n<!-- b -->", "- ```\n  a\n  ```\n\n"),
        ("A\n<div hidden>\n\n<div>b</div>\n\nc\n\n</div>\nd", "A\n\nd"),
        ("A <i style='display: none'>b</i> <script>c</script>List<String>", "A  List<String>"),
        ("<table><tr><td>A<td>B<tr><td colspan=2>5</table>", "\n\n" * 2 + "| A | B |\n| --- | --- |\n| 5 | 5 |"),
        *(
            (text, text)
            for text in (
                "Use the <!-- marker.\n\nEnd with -->.",
                "Ignore {/*.log,*/} files.",
                "`<!-- a -->` ``b ` <!-- c -->``\n\n    <!-- d -->\n\n```\n<p hidden>e</p>\n```",
                "Put <title> and <table> here, <a title='hidden'>f</a>",
                "a " + "`" * 50_000,
            )
        ),
    ],
    ids=lambda text: text[:20],
)
def test_only_hidden_content_is_removed_from_markdown(text, expected_text):
    assert markdown.convert_markdown(text.encode()).parts[0][1].strip() == expected_text.strip()


def test_comments_are_removed_from_markdown_and_mdx():
    assert read_passages("# Fees <!-- a -->\nFive {/* b */}", ".md") == [("Fees", "Five {/* b */}")]
    assert read_passages("# Fees\nFive {/* b */}", ".mdx") == [("Fees", "Five")]


def test_a_pdf_is_split_by_page_and_a_page_without_text_is_reported():
    text = read_with_suffix(build_pdf("The first page.", "", "The third page."), ".pdf")
    assert [(page, passage.lstrip("# ")) for page, passage in split_markdown(text)] == [
        (1, "The first page."),
        (3, "The third page."),
    ]
    assert text.omissions == ["page 2, blank or in need of OCR"]


@pytest.mark.parametrize(
    ("limit_name", "limit", "message"),
    [
        ("MAX_MEMORY_MEGABYTES", 100, "needs more than 100 MB"),
        ("CONVERSION_TIMEOUT_SECONDS", 0.01, r"takes more than 0\.01 s"),
    ],
)
def test_a_conversion_that_exceeds_a_resource_limit_is_stopped(monkeypatch, limit_name, limit, message):
    monkeypatch.setattr(reader, limit_name, limit)
    with pytest.raises(UnreadableFileError, match=message):
        read_with_suffix(b"<p>tea</p>" * 1_000_000, ".html")

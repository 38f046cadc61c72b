import gzip
import io
import tarfile
import zipfile

import docx
import pytest

from perdure import File
from perdure.memory.knowledge.loading import split_document
from perdure.services.documents.contents import extract_contents
from perdure.services.documents.formats import Format, detect_file_type
from perdure.services.documents.results import UnreadableFileError
from tests.support.documents import build_pdf, read_passages, save_to_bytes
from tests.support.files import build_image
from tests.support.mail import build_mail


def build_word_file():
    document = docx.Document()
    document.add_paragraph("Hello")
    return save_to_bytes(document)


def build_zip():
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr("a.txt", "a")
    return output.getvalue()


@pytest.mark.parametrize("suffix", ["", ".txt", ".xls", ".png"])
@pytest.mark.parametrize(
    ("data", "expected_format"),
    [
        (build_pdf("Hello"), Format.PDF),
        (b"\r\n\xef\xbb\xbf" + build_pdf("Hello"), Format.PDF),
        (build_word_file(), Format.CONTAINER),
        (rb"{\rtf1 Hello}", Format.RTF),
        (build_image("TIFF"), Format.IMAGE),
        (build_mail("Hello").as_bytes(), Format.MAIL),
        (b"BMW,5\nMZ,2", Format.TEXT),
        (b"From: Ann\nTo: all\nSubject: a memo\n\nHello", Format.TEXT),
        (b"A PDF begins with %PDF-1.7.", Format.TEXT),
    ],
    ids=lambda value: value if isinstance(value, Format) else "",
)
def test_the_format_is_detected_from_the_bytes(data, suffix, expected_format):
    assert detect_file_type(data, suffix).format is expected_format


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("report.doc", build_word_file()),
        ("report.doc", rb"{\rtf1 Hello}"),
        ("export.xls", b"<html><body><p>Hello</p></body></html>"),
        ("download", b"<!DOCTYPE html><p>Hello"),
    ],
    ids=["docx", "rtf", "html", "no-suffix"],
)
def test_a_misnamed_document_is_read(name, data):
    assert extract_contents(File(name, data=data)).text == "Hello"


@pytest.mark.parametrize(
    ("data", "media_type"),
    [
        (build_zip(), "application/zip"),
        (gzip.compress(b"a"), "application/gzip"),
        (tarfile.TarInfo("a").tobuf() + bytes(1024), "application/x-tar"),
        (b"\0\0\0\x18ftypisom\0\0\0\0isommp42" + bytes(50), "video/mp4"),
    ],
    ids=["zip", "gzip", "tar", "mp4"],
)
def test_an_unsupported_format_is_reported(data, media_type):
    assert (
        extract_contents(File("a.txt", data=data)).unreadable_reason
        == f"has the format {media_type}, which cannot be read"
    )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Empfänger;Betrag\r\nBäckerei Kühn;1.204,50 €\r\n", "cp1252"),
        ("Date,Payee,Amount\n" + "2026-01-02,Corner Stores,£12.50\n" * 30, "cp1252"),
        ("a,b\n" * 100_000 + "Bäckerei Kühn", "cp1252"),
        ("id,名前\n1,山田太郎\n", "cp932"),
        ("id,姓名\n1,张伟\n", "gbk"),
        ("name\tcity\nJosé\tZürich\n", "utf-16"),
        ("name\tcity\nJosé\tZürich\n", "utf-16-be"),
        ('<?xml version="1.0" encoding="ISO-8859-15"?><a>5 €</a>', "iso8859-15"),
        ('<?xml version="1.0" encoding="ISO-8859-7"?><a>Ωδή</a>', "iso8859-7"),
        ('<?xml version="1.0" encoding="UTF-16"?><a>5 €</a>', "utf-8"),
        ('<meta charset="iso-8859-1"><p>£5 or 6 €', "cp1252"),
        ('<meta charset="iso-8859-1"><p>£5 or 6 €', "utf-8"),
        ('<meta http-equiv="Content-Type" content="text/html; charset=Shift_JIS"><p>東京', "cp932"),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_text_is_decoded_by_its_declared_or_detected_encoding(text, encoding):
    assert detect_file_type(text.encode(encoding)).text == text


def test_knowledge_rejects_an_error_page_that_was_saved_as_a_pdf():
    with pytest.raises(UnreadableFileError, match=r"is text, not a readable \.pdf file"):
        read_passages("<html>Please sign in.", ".pdf")


def test_knowledge_rejects_a_document_with_too_much_text():
    with pytest.raises(UnreadableFileError, match="more than 10,000,000 characters"):
        read_passages("word " * 2_000_001, ".txt")


@pytest.mark.parametrize(
    ("value", "charset", "encoding"),
    [
        ("£5", "windows-1252", "cp1252"),
        ("5 €", '"ISO-8859-1"', "cp1252"),
        ("Ł5", "windows-1250", "cp1250"),
        ("张伟", "gb2312", "gbk"),
        ("Crème", "cp850", "cp850"),
        ("Crème", "iso-8859-1", "utf-8"),
    ],
)
def test_the_charset_of_the_media_type_is_honoured(value, charset, encoding):
    text = f"item,price\nTea,{value}"
    assert extract_contents(File("a.csv", f"text/csv; charset={charset}", text.encode(encoding))).text == text


def test_the_charset_of_a_mail_attachment_is_honoured():
    message = build_mail("Hello")
    message.add_attachment("item,price\nTea,£5", subtype="csv", charset="windows-1252", filename="a.csv")
    [attachment] = extract_contents(File("a.eml", data=message.as_bytes())).attachments
    assert extract_contents(attachment).text == "item,price\nTea,£5"


def test_a_file_that_is_invalid_in_its_charset_is_reported():
    file = File("a.csv", "text/csv; charset=shift_jis", "item,price\nTea,café\n".encode("cp1252"))
    assert extract_contents(file).unreadable_reason.startswith("is not valid")


@pytest.mark.parametrize("media_type", ["text/csv", "text/csv; charset=unknown", "text/csv; charset=utf-8"])
def test_a_guessed_encoding_is_reported(media_type):
    text = extract_contents(File("a.csv", media_type, "Город Москва".encode("cp1251"))).text
    assert text.startswith("Город Москва\n\n[The encoding cp1251 is a guess")


def test_knowledge_reports_a_guessed_encoding_unless_one_is_named():
    data = "Город Москва".encode("cp1251")
    assert split_document(data, ".txt")[1] == ["any characters that the guessed encoding cp1251 misreads"]
    assert split_document(data, ".txt", "cp1251")[1] == []


def test_an_encoding_that_xml_declares_is_not_reported_as_a_guess():
    text = '<?xml version="1.0" encoding="ISO-8859-15"?><a>5 €</a>'
    assert extract_contents(File("a.xml", data=text.encode("iso8859-15"))).text == text


def test_rtf_text_that_only_a_style_hides_is_omitted():
    data = (
        rb"{\rtf1{\stylesheet{\s0 Normal;}{\s1\v Note;}{\s2\sbasedon1 Derived;}{\*\cs3\v Inline;}}"
        rb"\pard\plain\s1 secret\par\pard\plain\s2 secret\par\pard\plain\s0 Hello{\cs3 secret}\par}"
    )
    assert extract_contents(File("a.rtf", data=data)).text == "Hello\n\n[Left out: hidden text]"

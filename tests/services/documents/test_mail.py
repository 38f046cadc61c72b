import base64
from email.message import EmailMessage

import compressed_rtf
import pytest

from perdure import File
from perdure.memory.knowledge.loading import split_document
from perdure.services.documents.results import UnreadableFileError
from tests.support.compound_files import build_compound_file
from tests.support.documents import build_pdf, convert_in_process
from tests.support.files import build_image
from tests.support.mail import build_mail, build_msg_storage, build_tnef, build_tnef_properties

INVOICE = File("invoice.pdf", data=build_pdf("Total 40 euros"))
HEADERS = "From: billing@supplier.example\nTo: payables@buyer.example\nSubject: Rechnung für März"


def list_attachments(result):
    return [File(file.name, file.media_type, file.data) for file in result.attachments]


def build_msg():
    inner_message = build_msg_storage(
        {0x0037001E: "Счёт".encode("cp1251"), 0x1000001F: "Inner body", 0x3FFD0003: 1251},
        header_bytes=24,
        attach_0=build_msg_storage({0x3707001F: "terms.txt", 0x37010102: b"Terms"}),
    )
    properties = {
        0x0037001F: "Rechnung für März",
        0x00390040: 134168256000000000,
        0x0C1A001F: "Billing",
        0x5D01001F: "billing@supplier.example",
        0x1000001F: "Plain body",
        0x10130102: "<p>Dose 10<sup>3</sup> für Sie".encode("cp1252"),
        0x3FDE0003: 1252,
    }
    storage = build_msg_storage(
        properties,
        header_bytes=32,
        recip_0=build_msg_storage({0x3001001F: "Ann", 0x39FE001F: "ann@buyer.example", 0x0C150003: 1}),
        recip_1=build_msg_storage({0x3003001F: "bob@buyer.example", 0x0C150003: 2}),
        attach_0=build_msg_storage({0x3707001F: INVOICE.name, 0x37010102: INVOICE.data}),
        attach_1=build_msg_storage({0x3701000D: inner_message}),
        attach_2=build_msg_storage({0x3707001F: "shared.xlsx"}),
    )
    return build_compound_file(storage)


def build_winmail():
    body = compressed_rtf.compress(rb"{\rtf1\ansi\ansicpg1252 Gr\'fc\'dfe, 10{\super 3}\par}")
    return build_tnef(
        (1, 0x9003, build_tnef_properties({0x10090102: body})),
        (2, 0x9002, bytes(14)),
        (2, 0x8010, b"INVOIC~1.PDF\0"),
        (2, 0x800F, INVOICE.data),
        (2, 0x9005, build_tnef_properties({0x3707001F: "invoice.pdf\0".encode("utf-16-le")})),
    )


def test_an_email_yields_headers_text_and_attachments():
    result = convert_in_process(build_mail("Bitte überweisen.", INVOICE).as_bytes())
    assert result.join_parts() == f"{HEADERS}\nAttachments: invoice.pdf\n\nBitte überweisen."
    assert list_attachments(result) == [INVOICE]


def test_the_html_alternative_is_read_and_its_inline_image_is_an_attachment():
    message = build_mail("Open this in a browser.")
    message.add_alternative('<p>Pay <s>50</s> 40<p hidden>secret</p><img src="cid:logo@x" alt="Logo">', "html")
    message.get_payload()[1].add_related(build_image(), "image", "png", cid="<logo@x>")
    result = convert_in_process(message.as_bytes())
    assert result.parts[0][1].endswith("Attachments: logo.png\n\nPay ~~50~~ 40\n\n![Logo](cid:logo@x)")
    assert result.omissions == ["hidden text"]
    assert list_attachments(result) == [File("logo.png", data=build_image())]


def test_text_on_both_sides_of_an_inline_attachment_is_read():
    message = build_mail("Before.", INVOICE)
    message.add_attachment("After.", disposition="inline")
    assert convert_in_process(message.as_bytes()).join_parts().endswith("Before.\n\nAfter.")


@pytest.mark.parametrize(
    ("text", "encoding", "label"),
    [
        ("5 € für Sie", "cp1252", "iso-8859-1"),
        ("5 € für Sie", "utf-8", "us-ascii"),
        ("£5", "cp1252", "windows-1252"),
        ("請求書を送ります", "iso2022-jp", "iso-2022-jp"),
        ("朱镕基的发票", "gbk", "gb2312"),
        ("Товар можно вернуть в течение недели", "cp1251", "x-unknown"),
    ],
)
def test_a_declared_charset_is_honoured_in_the_body_and_in_raw_headers(text, encoding, label):
    source = f"From: a@b.example\nSubject: {text}\nContent-Type: text/plain; charset={label}\n\n{text}"
    assert (
        convert_in_process(source.encode(encoding), ".eml").join_parts()
        == f"From: a@b.example\nSubject: {text}\n\n{text}"
    )


@pytest.mark.parametrize("form", ["message/rfc822", "base64", "file"])
def test_an_attached_message_is_quoted_and_its_attachments_get_unique_names(form):
    inner_invoice = File("invoice.pdf", data=build_pdf("Total 99 euros"))
    inner_message = build_mail("Inner body.", inner_invoice)
    message = build_mail("Outer body.", INVOICE)
    if form == "file":
        message.add_attachment(inner_message.as_bytes(), "application", "octet-stream", filename="original.eml")
    elif form == "base64":
        part = EmailMessage()
        part["Content-Type"] = "message/rfc822"
        part["Content-Transfer-Encoding"] = "base64"
        part.set_payload(base64.encodebytes(inner_message.as_bytes()).decode())
        message.attach(part)
    else:
        message.add_attachment(inner_message)
    result = convert_in_process(message.as_bytes())
    assert f"[Attached message]\n\n{HEADERS}\nAttachments: invoice-2.pdf\n\nInner body." in result.join_parts()
    assert list_attachments(result) == [INVOICE, File("invoice-2.pdf", data=inner_invoice.data)]


def test_an_attachments_name_has_no_directory():
    result = convert_in_process(
        build_mail("Hi", File("../../März.txt", data="a"), File("C:\\temp\\b.txt", data="b")).as_bytes()
    )
    assert [file.name for file in result.attachments] == ["März.txt", "b.txt"]


def test_an_outlook_message_yields_headers_text_and_attachments():
    result = convert_in_process(build_msg())
    assert result.parts[0][1].split("\n\n") == [
        "From: Billing <billing@supplier.example>\nTo: Ann <ann@buyer.example>\nCc: bob@buyer.example\n"
        "Date: Sun, 01 Mar 2026 08:00:00 +0000\nSubject: Rechnung für März\nAttachments: invoice.pdf",
        "Dose 10³ für Sie",
        "[Attached message]",
        "Subject: Счёт\nAttachments: terms.txt",
        "Inner body",
        "[End of the attached message]",
    ]
    assert list_attachments(result) == [INVOICE, File("terms.txt", data="Terms")]
    assert result.omissions == ["the attachment 'shared.xlsx', which is a link or an embedded object"]


@pytest.mark.parametrize("is_attached", [False, True])
def test_winmail_dat_is_unpacked(is_attached):
    winmail = File("winmail.dat", "application/ms-tnef", build_winmail())
    result = convert_in_process(build_mail("Hi", winmail).as_bytes() if is_attached else winmail.data)
    assert "Grüße, 10³" in result.join_parts()
    assert list_attachments(result) == [INVOICE]


def test_a_damaged_attached_message_is_reported_and_the_rest_is_read():
    result = convert_in_process(build_mail("Hi", File("winmail.dat", data=build_winmail()[:200]), INVOICE).as_bytes())
    assert result.omissions[0].startswith("the attached message 'winmail.dat', which is not a readable e-mail")
    assert list_attachments(result) == [INVOICE]


def test_every_message_of_a_mailbox_is_read():
    separator = b"From billing@supplier.example Sun Mar  1 08:00:00 2026\n"
    text = convert_in_process(
        b"".join(separator + build_mail(body).as_bytes() for body in ("First.", "Second."))
    ).join_parts()
    assert text.count(HEADERS) == 2
    assert "Second." in text


def test_encrypted_content_is_reported():
    source = b"From: a@b.example\nMIME-Version: 1.0\nContent-Type: application/pkcs7-mime\n\nAAAA"
    assert convert_in_process(source).omissions == ["content that is encrypted, or wrapped in a signature"]


def test_too_many_attachments_are_rejected():
    message = build_mail("Hi", *(File(f"{number}.txt", data="a") for number in range(101)))
    with pytest.raises(UnreadableFileError, match="more than 100 attachments"):
        convert_in_process(message.as_bytes())


def test_messages_that_are_nested_too_deeply_are_rejected():
    source = b"From: a@b.example\nContent-Type: message/rfc822\n\n" * 12 + b"Subject: a\n\nb"
    with pytest.raises(UnreadableFileError, match="nested more than 10 deep"):
        convert_in_process(source, ".eml")


def test_knowledge_loads_the_text_of_an_email_and_reports_its_attachments():
    passages, omissions = split_document(build_mail("Pay by April.", INVOICE).as_bytes(), ".eml")
    assert passages[0].text.endswith("Pay by April.")
    assert omissions == ["the attachment 'invoice.pdf'"]

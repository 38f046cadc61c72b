import gzip
import io
import json
import re
import unicodedata

import pytest
from PIL import ExifTags, Image

from perdure import Agent, File, Model, tool
from perdure.services.documents import contents
from perdure.services.providers.clients import create_model
from perdure.services.providers.endpoint import Endpoint
from perdure.testing import Raw, ScriptedModel, call
from tests.support.documents import build_pdf
from tests.support.files import build_image, create_post_tool, draw_chart, list_sent_files
from tests.support.mail import build_mail
from tests.support.responses import build_anthropic_message, build_error_response

PHOTO = File("photo.png", data=build_image())
INVOICE = File("invoice.pdf", data=build_pdf("Total 40 euros", "Thank you"))
CARD = "4111 1111 1111 1111"


@pytest.mark.parametrize(
    ("name", "expected_formats"),
    {
        "gpt-4o-mini": "image pdf",
        "gpt-5.2": "image pdf",
        "o3": "image pdf",
        "anthropic/claude-sonnet-4.5": "image pdf",
        "qwen2.5vl:7b": "image",
        "o3-mini": "",
        "gpt-3.5-turbo": "",
        "gpt-oss-120b": "",
        "llama3.3": "",
    }.items(),
)
def test_supported_media_types_are_inferred_from_the_model_name(name, expected_formats):
    endpoint = Endpoint(
        Model(name), create_model(f"openai-chat:{name}", "http://127.0.0.1:1", "key"), "native", 9000, False
    )
    assert [
        kind
        for kind, media_type in {"image": "image/png", "pdf": contents.PDF_MEDIA_TYPE}.items()
        if endpoint.supports_media_type(media_type)
    ] == expected_formats.split()


def test_an_images_media_type_is_detected_from_its_content():
    assert (
        contents.extract_contents(File("really-a-jpeg.png", data=build_image("JPEG"))).images[0].media_type
        == "image/jpeg"
    )


def test_an_image_is_rotated_and_downscaled():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    [image] = contents.extract_contents(File("phone.jpg", data=build_image("JPEG", (4000, 3000), exif=exif))).images
    assert Image.open(io.BytesIO(image.data)).size == (1500, 2000)


@pytest.mark.parametrize(
    ("file", "text", "expected_reason"),
    [
        (File("data.json", data='{"a": 1}'), '{"a": 1}', ""),
        (File("excel.csv", data="a;b\r\n1;é".encode("utf-16")), "a;b\n1;é", ""),
        (File("download", "application/pdf", build_pdf("Hello")), "Hello", ""),
        (File("empty.txt", data=b""), "", "is empty"),
        (File("cut.png", data=build_image()[:20]), "", "is not a readable image (Truncated File Read)"),
        (File("payments.csv", "text/csv; charset=cp1252", "Kühn;88,00 €".encode("cp1252")), "Kühn;88,00 €", ""),
        (File("notes.pdf", data="Not a PDF."), "Not a PDF.", ""),
        (File("backup.txt", data=gzip.compress(b"a")), "", "has the format application/gzip, which cannot be read"),
        (File("locked.pdf", data=build_pdf("Hello", password="x")), "", "needs a password"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_extraction_returns_text_or_an_unreadable_reason(file, text, expected_reason):
    extracted = contents.extract_contents(file)
    assert extracted.text.lstrip("# ") == text
    assert extracted.unreadable_reason == expected_reason
    assert bool(extracted.pdf) == (file.name == "download")


async def test_a_text_model_gets_pages_of_masked_text_and_is_told_what_it_cannot_see(start_harness):
    text = f"Card {CARD}\n" + "".join(f"line {number}\n" for number in range(900))

    def read_next_page(request):
        offsets = re.findall(r'read_attachment with name="long.txt" and offset=(\d+)', request.last)
        return call("read_attachment", name="long.txt", offset=int(offsets[-1])) if offsets else "Read."

    harness = await start_harness(Agent("a"), read_next_page, context_window=12_000)
    await harness.run("Read.", files=[PHOTO, INVOICE, File("long.txt", data=text)])
    last_request = harness.model.requests[-1]
    assert 'cannot see what is in the file "photo.png": it is an image' in last_request.text
    assert list_sent_files(last_request) == []
    assert "[Page 1]" in last_request.text
    assert "Total 40 euros" in last_request.text
    assert CARD not in last_request.text
    pages = re.findall(r'<file name="long.txt">\n(.*?)\n</file>', last_request.text, re.DOTALL)
    assert len(pages) > 1
    assert "".join(pages).partition("\n")[2] == text.partition("\n")[2].strip()


async def test_a_short_file_does_not_add_the_read_attachment_tool(start_harness):
    harness = await start_harness(Agent("a"), "Read.", context_window=12_000)
    await harness.run("Read.", files=[File("short.txt", data="All of it.")])
    assert harness.model.requests[-1].tools == []


async def test_a_model_that_reads_files_gets_them_as_they_are_unless_they_hold_a_secret(start_harness):
    scan = File("scan.pdf", data=build_pdf(""))
    statement = File("statement.pdf", data=build_pdf(f"Card {CARD}"))
    with ScriptedModel(call("draw", colour="blue"), "Seen.", "Still there.") as script:
        harness = await start_harness(Agent("a", tools=[draw_chart]), model=script.model("openai-chat:gpt-4o"))
        await harness.run("Look.", files=[PHOTO, INVOICE, scan, statement], conversation="c")
        await harness.run("And now?", conversation="c")
    attachments = [
        ("image/png", PHOTO.data),
        (contents.PDF_MEDIA_TYPE, INVOICE.data),
        (contents.PDF_MEDIA_TYPE, scan.data),
    ]
    attachments_with_chart = [*attachments, ("image/png", build_image(color="blue"))]
    assert list(map(list_sent_files, script.requests)) == [attachments, attachments_with_chart, attachments_with_chart]
    assert "Card [card" in script.requests[0].text
    assert "Total 40" not in script.requests[0].text


async def test_anthropic_gets_image_and_document_blocks(start_harness):
    with ScriptedModel(build_anthropic_message({"type": "text", "text": "Seen."})) as script:
        harness = await start_harness(Agent("a"), model=script.model("anthropic:claude-sonnet-5-5"), stream=False)
        await harness.run("Look.", files=[PHOTO, INVOICE])
    [user_message] = script.requests[0].messages
    assert [block["type"] for block in user_message["content"]] == ["text", "text", "image", "text", "document"]


async def test_a_model_that_refuses_files_gets_their_text_and_so_does_a_fallback(start_harness):
    def reject_files(request):
        if list_sent_files(request):
            return build_error_response(400, "Invalid content type.")
        return "Read." if request.results else call("draw")

    with (
        ScriptedModel(reject_files) as rejecting_server,
        ScriptedModel(lambda _: Raw({}, 401)) as failing_server,
        ScriptedModel("Read.") as fallback_server,
    ):
        models = (
            rejecting_server.model(reads=["image", "pdf"]),
            failing_server.model(reads=["image", "pdf"], fallback=fallback_server.model()),
        )
        harness = await start_harness(
            [Agent(name, tools=[draw_chart], model=model) for name, model in zip("ab", models, strict=True)], model=None
        )
        for name in "ab":
            assert (await harness.run("Look.", agent=name, files=[PHOTO, INVOICE])).answer == "Read."
    assert [
        len(list_sent_files(request))
        for request in (*rejecting_server.requests, *failing_server.requests, *fallback_server.requests)
    ] == [
        2,
        0,
        0,
        2,
        0,
    ]
    for request in (rejecting_server.requests[-1], fallback_server.requests[0]):
        assert "Total 40 euros" in request.text
        assert "it is an image" in json.dumps(request.messages)


async def test_a_pdf_is_sent_as_text_if_it_has_a_secret_or_exceeds_the_budget(start_harness):
    def create_letter(password: str) -> File:
        return File("letter.pdf", data=build_pdf(f"Use {password} to sign in"))

    def respond(request):
        placeholder = re.search(r"\[[\w ]+ ~\w+\]", request.last)
        return call("create_letter", password=placeholder[0]) if placeholder and not request.results else "Done."

    with ScriptedModel(respond) as script:
        harness = await start_harness(
            Agent("a", tools=[tool(create_letter, secrets=True)]), model=script.model(reads=["pdf"])
        )
        await harness.run("My password is Zebra-Kettle-9931")
        assert (await harness.run("Read.", files=[INVOICE], budget={"tokens": 8000})).status == "completed"
    _, masked_request, budgeted_request = script.requests
    assert list_sent_files(masked_request) == list_sent_files(budgeted_request) == []
    assert "to sign in" in masked_request.text
    assert "Zebra" not in masked_request.text


def read_next_images(request):
    parts = request.messages[-1]["content"]
    text = "".join(part.get("text", "") for part in parts) if isinstance(parts, list) else parts
    offsets = re.findall(r'read_attachment with name="(.*?)" and offset=(\d+)', text)
    return call("read_attachment", name=offsets[-1][0], offset=int(offsets[-1][1])) if offsets else "Read."


def list_grey_levels(request):
    return [Image.open(io.BytesIO(data)).convert("L").getpixel((5, 5)) for _, data in list_sent_files(request)]


async def test_a_model_gets_every_page_of_a_long_fax(start_harness):
    first_page, *other_pages = (Image.new("L", (20, 30), level) for level in range(45))
    first_page.save(fax := io.BytesIO(), "TIFF", save_all=True, append_images=other_pages)
    with ScriptedModel(read_next_images) as script:
        harness = await start_harness(Agent("a"), model=script.model(reads=["image"], context_window=1_000_000))
        result = await (await harness.start("Read.", files=[File("fax.tif", data=fax.getvalue())])).result()
    assert list(map(list_grey_levels, script.requests)) == [[*range(20)], [*range(20, 40)], [*range(25, 45)]]
    assert "image 45 of 45" in script.requests[-1].text
    assert not result.files


async def test_a_model_that_reads_only_images_gets_the_pages_of_a_scanned_pdf(start_harness):
    Image.new("L", (60, 80), 0).save(
        scan := io.BytesIO(), "PDF", save_all=True, append_images=[Image.new("L", (60, 80), 255)]
    )
    with ScriptedModel("Read.") as script:
        harness = await start_harness(Agent("a"), model=script.model(reads=["image"], context_window=100_000))
        await harness.run("Read.", files=[File("scan.pdf", data=scan.getvalue())])
    assert list_grey_levels(script.requests[0]) == [0, 255]


async def test_a_csv_file_of_over_ten_megabytes_is_paged(start_harness):
    text = "day,total\n" + "Monday,40\n" * 1_100_000 + "Sunday,77"
    harness = await start_harness(Agent("a"), call("read_attachment", name="big.csv", offset=len(text) - 9), "Read.")
    await harness.run("Read.", files=[File("big.csv", data=text)])
    first_request, last_request = harness.model.requests
    assert "day,total\nMonday,40" in first_request.text
    assert "Sunday,77" in last_request.results[-1]


@pytest.mark.parametrize("name", ["mail.eml", "download"])
async def test_an_attachment_of_an_email_is_shown_and_can_be_passed_to_a_tool(start_harness, name):
    post_tool, posted_files = create_post_tool()
    harness = await start_harness(Agent("a", tools=[post_tool]), call("post", file="invoice.pdf"), "Done.")
    await harness.run("Pay.", files=[File(name, data=build_mail(f"Card {CARD}", INVOICE).as_bytes())])
    prompt = harness.model.requests[0].text
    assert "Subject: Rechnung für März" in prompt
    assert prompt.count("Total 40 euros") == 1
    assert CARD not in prompt
    assert posted_files == [INVOICE]


async def test_an_email_from_a_tool_names_its_attachment_as_the_task_does(start_harness):
    other_invoice = File("invoice.pdf", data=build_pdf("Total 99 euros"))

    @tool(effect="read")
    def fetch_mail() -> File:
        return File("mail.eml", data=build_mail("Please pay.", other_invoice).as_bytes())

    post_tool, posted_files = create_post_tool()
    harness = await start_harness(
        Agent("a", tools=[fetch_mail, post_tool]), call("fetch_mail"), call("post", file="invoice-2.pdf"), "Done."
    )
    await harness.run("Pay.", files=[INVOICE])
    assert 'Its attachments are these files: "invoice-2.pdf"' in harness.model.requests[1].text
    assert [file.data for file in posted_files] == [other_invoice.data]


@pytest.mark.parametrize(
    ("uploaded_name", "written_name"),
    [
        (unicodedata.normalize("NFD", "März.txt"), "März.txt"),
        ("März.txt", unicodedata.normalize("NFD", "März.txt")),
        ("Note 9.41\u202fAM.txt", "Note 9.41 AM.txt"),
    ],
)
async def test_a_file_is_found_by_an_equivalent_form_of_its_name(start_harness, uploaded_name, written_name):
    post_tool, posted_files = create_post_tool()
    calls = [call("post", file=written_name), call("read_attachment", name=written_name, offset=30_000)]
    harness = await start_harness(Agent("a", tools=[post_tool]), calls, "Done.")
    file = File(uploaded_name, data="-" * 30_000 + "The end.")
    await harness.run("Post it.", files=[file])
    assert posted_files == [file]
    assert "The end." in harness.model.requests[-1].results[-1]


async def test_a_pdf_with_a_secret_in_its_hidden_text_is_not_sent_as_it_is(start_harness):
    statement = File("statement.pdf", data=build_pdf(f"Thank you) Tj 0 -20 Td 3 Tr (Card {CARD}"))
    with ScriptedModel("Read.") as script:
        harness = await start_harness(Agent("a"), model=script.model(reads=["pdf"], context_window=100_000))
        await harness.run("Read.", files=[statement])
    [request] = script.requests
    assert list_sent_files(request) == []
    assert "[Left out: hidden text on page 1]" in request.text
    assert CARD not in request.text

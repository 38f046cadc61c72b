import asyncio
import os

import pytest

from perdure import PerdureError
from perdure.memory.knowledge.store import KnowledgeStore
from tests.support.documents import build_pdf
from tests.support.stores import get_texts

RETURNS = "# Returns\n## Sale items\nDiscounted goods cannot be sent back.\n## Refunds\nMoney arrives in five days."


async def test_passages_of_each_format_are_found_and_cited(knowledge_store, write_document):
    write_document("help/returns.md", RETURNS)
    write_document("terms.PDF", build_pdf("Welcome.", "The warranty on bicycles lasts two years."))
    write_document("hours.html", "<h1>Opening hours</h1><p>We close at six.")
    write_document("zh.txt", "运费由卖家承担。".encode("utf-16"))
    await knowledge_store.load(write_document("zh2.txt", "发票在订单页面下载。"))
    for query, citation in {
        "How long until I get my money?": "docs/help/returns.md, Returns > Refunds",
        "bike guarantee": "docs/terms.PDF, page 2",
        "When does the shop shut?": "docs/hours.html, Opening hours",
        "谁付运费": "docs/zh.txt",
        "怎么开发票": "docs/zh2.txt",
    }.items():
        assert (await knowledge_store.search(query))[0].citation == citation
    assert get_texts(await knowledge_store.search("opening hours", tokens=6)) == ["We close at six."]


async def test_reloading_embeds_only_changes_and_removes_deleted_files(
    open_store, provider, database_url, write_document
):
    knowledge_store = KnowledgeStore(
        (await open_store(embedder="openai:size-16", database_url=database_url)).partitions
    )
    for name, text in {"returns.md": RETURNS, "same.txt": "Stays", "old.txt": "Goes"}.items():
        directory = write_document(name, text)
    await knowledge_store.load(write_document("../docs-more/other.txt", "Loaded apart").with_name("docs-more"))
    assert len((await knowledge_store.load(directory)).added) == 3
    write_document("returns.md", RETURNS.replace("five", "nine"))
    (directory / "old.txt").rename(directory / "new.txt")
    provider.received_texts.clear()

    report = await knowledge_store.load(directory)
    assert report.added == ["docs/new.txt"]
    assert report.updated == ["docs/returns.md"]
    assert report.unchanged == ["docs/same.txt"]
    assert report.removed == ["docs/old.txt"]
    assert provider.received_texts == ["Goes", "Returns > Refunds\nMoney arrives in nine days."]
    assert sorted(get_texts(await knowledge_store.search("all", limit=20))) == [
        *("Discounted goods cannot be sent back.", "Goes", "Loaded apart", "Money arrives in nine days.", "Stays")
    ]


async def test_a_moved_directory_is_updated_and_a_name_conflict_requires_replace(
    knowledge_store, write_document, tmp_path
):
    await knowledge_store.load(directory := write_document("a.txt", "First"))
    (tmp_path / "moved").mkdir()
    await knowledge_store.load(directory.rename(tmp_path / "moved" / "docs"))
    assert get_texts(await knowledge_store.search("any")) == ["First"]
    (tmp_path / "moved/docs/old.txt").write_text("Stale")
    await knowledge_store.load(tmp_path / "moved/docs")
    (tmp_path / "moved/docs/a.txt").unlink()
    with pytest.raises(PerdureError, match=r"Another docs is already loaded, with .*moved.*--replace"):
        await knowledge_store.load(write_document("a.txt", "Second"))
    assert sorted(get_texts(await knowledge_store.search("any"))) == ["First", "Stale"]
    await knowledge_store.load(tmp_path / "docs", replace=True)
    assert get_texts(await knowledge_store.search("any")) == ["Second"]


async def test_a_directory_that_is_now_empty_keeps_its_documents(knowledge_store, write_document):
    write_document("shared/b.txt", "Mounted")
    await knowledge_store.load(directory := write_document("a.txt", "First"), tenant="t")
    (directory / "shared/b.txt").rename(directory / "shared/.gitkeep")
    assert "knowledge remove" in (await knowledge_store.load(directory, tenant="t")).skipped["docs/shared"]
    (directory / "a.txt").rename(directory / "logo.png")
    with pytest.raises(
        PerdureError, match=r"no documents now.* 2 loaded.*perdure knowledge remove .*docs .*--tenant t"
    ):
        await knowledge_store.load(directory, tenant="t")
    assert sorted(get_texts(await knowledge_store.search("any", tenant="t"))) == ["First", "Mounted"]
    assert len(await knowledge_store.remove(str(directory), tenant="t")) == 2


async def test_the_report_names_what_was_left_out_of_a_file(knowledge_store, write_document):
    write_document("~$open.docx", "")
    report = await knowledge_store.load(write_document("terms.pdf", build_pdf("The terms of sale.", "")))
    assert report.added == ["docs/terms.pdf"]
    assert report.skipped == {}
    assert report.left_out == {"docs/terms.pdf": ["page 2, blank or in need of OCR"]}


async def test_a_search_of_several_collections_embeds_its_query_once_and_ranks_them_together(
    open_store_on_each_engine, provider, write_document
):
    knowledge_store = KnowledgeStore((await open_store_on_each_engine(embedder="openai:size-256")).partitions)
    document = "".join(f"# Part {number}\nThe fee for part p{number} is low.\n" for number in range(50))
    await knowledge_store.load(write_document("shared.md", document) / "shared.md")
    await knowledge_store.load(write_document("own.txt", "The fee for part zx9 is high.") / "own.txt", tenant="t")
    provider.received_texts.clear()
    for query, expected_citation in (("fee for zx9", "own.txt"), ("fee for p7", "shared.md, Part 7")):
        assert (await knowledge_store.search(query, tenant="t"))[0].citation == expected_citation
    assert len(provider.received_texts) == 2


async def test_a_file_that_was_deleted_while_its_directory_moved_is_removed(knowledge_store, write_document, tmp_path):
    write_document("old.txt", "Stale")
    await knowledge_store.load(directory := write_document("a.txt", "Kept"))
    (tmp_path / "moved").mkdir()
    (directory / "old.txt").unlink()
    report = await knowledge_store.load(directory.rename(tmp_path / "moved" / "docs"))
    assert report.removed == ["docs/old.txt"]
    assert get_texts(await knowledge_store.search("any")) == ["Kept"]
    assert await knowledge_store.empty(["default", "hadnbook"], tenant="t") == ["hadnbook"]


async def test_files_that_cannot_be_loaded_are_named_and_the_rest_continue(
    knowledge_store, write_document, monkeypatch
):
    monkeypatch.setattr("perdure.memory.knowledge.loading.MAX_FILE_BYTES", 1_000_000)
    monkeypatch.setattr("perdure.memory.knowledge.loading.MAX_PASSAGES", 3)
    await knowledge_store.load(directory := write_document("broken.pdf", build_pdf("From before it broke.")))
    for name, content in {
        "broken.pdf": b"%PDF-1.7 junk",
        "locked.pdf": build_pdf("x", password="p"),
        "scan.pdf": build_pdf(""),
        "binary.txt": bytes(range(128)) * 9,
        "controls.txt": bytes(range(1, 128)) * 9,
        "huge.md": "x" * 1_000_001,
        "long.txt": "word " * 1000,
        "logo.png": b"",
        ".git/config": "x",
        "empty.md": "",
        os.fsdecode(b"z\xe9.md"): "Fine.",
    }.items():
        write_document(name, content)
    (directory / "dangling.md").symlink_to("nowhere")
    os.mkfifo(directory / "pipe.txt")

    report = await knowledge_store.load(directory)
    reasons = {"broken.pdf": "not a readable PDF", "locked.pdf": "password", "scan.pdf": "OCR", "huge.md": "1 MB"}
    reasons |= {"binary.txt": "binary data", "dangling.md": "regular file", "pipe.txt": "regular file"}
    reasons |= {"long.txt": "more than 3 passages", "controls.txt": "binary data"}
    assert len(report.skipped) == len(reasons)
    assert [name for name, reason in reasons.items() if reason not in report.skipped[f"docs/{name}"]] == []
    assert report.added == ["docs/empty.md", "docs/z\\xe9.md"]
    assert report.ignored == ["docs/logo.png"]
    assert sorted(get_texts(await knowledge_store.search("any"))) == ["## From before it broke.", "Fine."]


async def test_a_tenant_searches_its_own_and_the_shared_and_memory_stays_apart(open_store, write_document):
    memory = await open_store()
    knowledge_store = KnowledgeStore(memory.partitions)
    await knowledge_store.load(write_document("shared.md", RETURNS) / "shared.md")
    await knowledge_store.load(write_document("acme.txt", "Acme parks in bay 4.") / "acme.txt", tenant="acme")
    await knowledge_store.load(write_document("hr.txt", "Leave is 25 days.") / "hr.txt", collection="hr")
    await memory.add("A memory", user="default")

    async def search_file_names(query, **scope):
        return list(dict.fromkeys(hit.file for hit in await knowledge_store.search(query, limit=10, **scope)))

    assert await search_file_names("parking", tenant="acme") == ["acme.txt", "shared.md"]
    assert await search_file_names("refund", tenant="acme") == ["shared.md", "acme.txt"]
    assert await search_file_names("parking") == await search_file_names("parking", tenant="other") == ["shared.md"]
    assert await search_file_names("holiday leave", collections=["default", "hr"]) == ["hr.txt", "shared.md"]
    assert [document.file for document in await knowledge_store.documents(tenant="other")] == ["shared.md", "hr.txt"]
    assert get_texts(await memory.search("refund", user="default")) == ["A memory"]
    with pytest.raises(PerdureError, match=r"no file 'shared\.md'"):
        await knowledge_store.remove("shared.md", tenant="acme")


async def test_workers_that_load_one_directory_at_once_store_it_once(open_store, database_url, write_document):
    stores = [KnowledgeStore((await open_store(database_url=database_url)).partitions) for _ in range(3)]
    directory = write_document("returns.md", RETURNS)
    await asyncio.gather(*(store.load(directory) for store in stores))
    assert len(await stores[0].search("any", limit=10)) == 2
    assert await stores[1].remove("docs") == ["docs/returns.md"]
    assert await stores[0].search("any") == []

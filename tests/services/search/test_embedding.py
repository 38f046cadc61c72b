import pytest

from perdure import PerdureError
from perdure.memory.knowledge.store import KnowledgeStore
from tests.support.stores import get_texts


@pytest.mark.parametrize("index", ["default", "server"])
async def test_a_changed_embedder_names_reindex_which_then_works(open_store, provider, qdrant, tmp_path, index):
    options = {"qdrant_url": qdrant.url} if index == "server" else {}
    old_store, new_store = [await open_store(embedder=f"openai:size-{size}", **options) for size in (16, 32)]
    lyon = await old_store.add("lives in Lyon", user="u")
    await old_store.supersede(lyon.id, "lives in Oslo", user="u")
    await old_store.add("tea", user="left")
    await old_store.forget("left")
    (tmp_path / "faq.md").write_text("# Returns\nWithin 30 days.")
    await KnowledgeStore(old_store.partitions).load(tmp_path / "faq.md")
    for operation in (lambda: new_store.search("lives", user="u"), lambda: new_store.add("tea", user="newcomer")):
        with pytest.raises(PerdureError, match=r"size 16.*size 32.*`perdure memory reindex`"):
            await operation()

    assert await new_store.reindex() == 2
    assert get_texts(await new_store.search("lives", user="u")) == ["lives in Oslo"]
    assert get_texts(await KnowledgeStore(new_store.partitions).search("returns")) == ["Within 30 days."]
    await new_store.add("tea", user="left")
    assert len(qdrant.points()) == (3 if options else 0)
    for user in ("u", "newcomer"):
        with pytest.raises(PerdureError, match="PERDURE_EMBEDDER"):
            await old_store.add("from a worker that was not restarted", user=user)
    assert await new_store.list(user="newcomer") == []


@pytest.mark.parametrize(
    ("embedder", "expected_message"),
    [
        ("local:BAAI/bge-smal-en", "bge-small-en"),
        ("nonsense", "PROVIDER:MODEL"),
        ("openai:size-8", "Incorrect API key"),
    ],
)
async def test_an_embedder_that_cannot_be_used_is_explained(open_store, provider, embedder, expected_message):
    store = await open_store(embedder=embedder)
    provider.status = 401
    with pytest.raises(PerdureError, match="PERDURE_EMBEDDER") as error_info:
        await store.add("tea")
    assert expected_message in str(error_info.value)

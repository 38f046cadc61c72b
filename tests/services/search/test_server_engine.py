"""A Qdrant server, for which `tests/support/qdrant.py` stands in."""

import asyncio
import random
import socket
import threading
from contextlib import closing
from functools import partial

import pytest
import structlog.testing

from perdure import Agent, PerdureError
from perdure.core.settings import Settings
from perdure.services.search.server_engine import ServerEngine, ServerPartition
from tests.support.stores import get_texts


@pytest.fixture
def open_server_store(open_store, provider, qdrant):
    return lambda size=16: open_store(embedder=f"openai:size-{size}", qdrant_url=qdrant.url)


async def test_workers_that_start_at_once_make_one_collection(open_server_store, qdrant):
    stores = [await open_server_store() for _ in range(3)]
    qdrant.race = asyncio.Barrier(3)
    await asyncio.gather(*(store.add("tea", user=f"u{index}") for index, store in enumerate(stores)))
    assert len(qdrant.shards) == 1
    assert len(qdrant.points()) == 3
    assert qdrant.refused == [409, 409]
    assert [store.partitions.indexes.server_error for store in stores] == [None] * 3


async def test_strict_mode_accepts_every_filter_and_points_hold_no_text(open_server_store, qdrant):
    store = await open_server_store()
    await store.add_many([{"text": "green tea"}] * 300, user="ana")
    labels = {"tags": ["zebra"], "conversation": "zebra", "source": "zebra", "core": True}
    await store.add("bicycle", user="ana", importance=9, **labels)
    filters = {"min_importance": 9, "layers": ["semantic"], "since": "2020-01-01", "until": "2999-01-01", **labels}
    assert get_texts(await store.search("green tea", user="ana", **filters)) == ["bicycle"]
    assert len(await store.search("green tea", user="ana")) == 10
    assert (qdrant.queries > 3) is True
    assert qdrant.refused == []
    assert store.partitions.indexes.server_error is None
    payloads = str([point.payload for point in qdrant.points()])
    assert [word for word in ("zebra", "ana", "tea", "bicycle") if word in payloads] == []


async def test_the_server_and_the_embedded_engine_find_the_same(open_server_store, open_store):
    server_store = await open_server_store()
    embedded_store = await open_store(embedder="openai:size-16", qdrant_url=None)
    rng = random.Random(0)
    words = [f"w{number}" for number in range(150)]
    # Lengths differ, so that no two tie for the last place among the candidates. An engine may keep either of those.
    texts = [" ".join(rng.choices(rng.sample(words, 9), k=rng.randint(20, 80))) for _ in range(300)]
    entries = [{"text": text, "conversation": f"c{index // 20}"} for index, text in enumerate(texts)]
    await server_store.add_many(entries, user="u")
    await server_store.add_many([{"text": "w1 w2"}] * 50, user="other")
    for query in ("w1 w2 w3 w4 w5 w6", "w7 w8 w9 w10 w11"):
        server_hits, embedded_hits = [
            await store.search(query, user="u", limit=3) for store in (server_store, embedded_store)
        ]
        assert [hit.id for hit in server_hits] == [hit.id for hit in embedded_hits]
        assert [hit.score for hit in server_hits] == pytest.approx([hit.score for hit in embedded_hits], rel=0.01)


async def test_a_restored_snapshot_is_repaired_even_where_nobody_searches(open_server_store, qdrant):
    store = await open_server_store()
    old_memory = await store.add("green tea", user="stays")
    await store.add("a secret", user="leaver")
    restore = qdrant.snapshot()
    await store.forget("leaver")
    new_memories = [await store.add("red bicycle", user=user) for user in ("stays", "newcomer")]
    restore()
    assert get_texts(await store.nearest("bicycle", user="stays", limit=1)) == ["red bicycle"]
    assert await store.tidy()
    assert qdrant.ids() == {old_memory.id, *(memory.id for memory in new_memories)}


async def test_what_a_restored_database_never_had_is_removed(open_server_store, open_store, qdrant, tmp_path):
    await (await open_server_store()).add("tea", user="gone")
    restored = await open_store(embedder="openai:size-16", qdrant_url=qdrant.url, home=tmp_path / "restored")
    retained = await restored.add("tea", user="u")
    assert await restored.tidy()
    assert qdrant.ids() == {retained.id}


async def test_points_that_were_deleted_on_the_server_are_noticed(open_server_store, qdrant):
    deleted, _ = await (await open_server_store()).add_many([{"text": "green tea"}, {"text": "bicycle"}], user="u")
    [name] = qdrant.shards
    qdrant.dispatch_request(("POST", "points/delete"), name, {"points": [deleted.id]})
    assert get_texts(await (await open_server_store()).search("tea", user="u", limit=1)) == ["green tea"]


async def test_a_server_without_scoped_keyword_statistics_is_rejected(open_server_store, qdrant):
    qdrant.version = "1.18.3"
    with pytest.raises(PerdureError, match=r"Qdrant 1\.18\.3\. Upgrade it to 1\.19"):
        await open_server_store()


async def test_the_store_works_during_a_qdrant_outage_and_resynchronizes(open_server_store, qdrant):
    store = await open_server_store()
    await store.add("gone soon", user="leaver")
    qdrant.down = True
    retained = await store.add("green tea", user="u")
    await store.forget("leaver")
    assert get_texts(await store.nearest("tea", user="u")) == ["green tea"]
    assert not await store.tidy()
    qdrant.down = False
    assert await (await open_server_store()).tidy()
    assert qdrant.ids() == {retained.id}


async def test_an_open_store_resynchronizes_in_the_background(open_server_store, qdrant, monkeypatch):
    monkeypatch.setattr("perdure.services.search.maintenance.MAINTENANCE_INTERVAL_SECONDS", 0.01)
    store = await open_server_store()
    qdrant.down = True
    await store.add("tea", user="u")
    qdrant.down = False
    async with asyncio.timeout(30):
        while not qdrant.points():
            await asyncio.sleep(0.01)


async def test_a_server_that_refuses_connections_loses_nothing(open_store):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        store = await open_store(qdrant_url=f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}")
        await store.add("tea", user="u")
        assert get_texts(await store.search("tea", user="u")) == ["tea"]
        with pytest.raises(PerdureError, match="PERDURE_QDRANT_URL"):
            await store.reindex()


@pytest.mark.parametrize("key", [None, "wrong-key"])
async def test_a_wrong_key_is_named_when_a_store_opens_and_when_a_worker_starts(open_store, start_harness, qdrant, key):
    qdrant.key = "right-key"
    for start in (
        open_store,
        partial(start_harness, Agent("a", memory=True)),
        partial(start_harness, Agent("a", knowledge=True)),
    ):
        with pytest.raises(PerdureError, match=r"refused the key.*PERDURE_QDRANT_API_KEY") as error_info:
            await start(qdrant_url=qdrant.url, qdrant_api_key=key)
        assert "wrong-key" not in str(error_info.value)
    await open_store(qdrant_url=qdrant.url, qdrant_api_key="right-key")


async def test_a_worker_starts_while_qdrant_is_down_but_not_with_a_bad_url(start_harness, qdrant):
    qdrant.down = True
    with structlog.testing.capture_logs() as logs:
        await start_harness(Agent("a", memory=True), qdrant_url=qdrant.url)
    assert [line["log_level"] for line in logs if "Qdrant" in line["event"]] == ["warning"]
    with pytest.raises(PerdureError, match="PERDURE_QDRANT_URL is not a URL"):
        await start_harness(Agent("a", memory=True), qdrant_url="grpc://127.0.0.1:1")


@pytest.mark.parametrize(
    ("url", "expected_url"),
    [
        ("https://127.0.0.1", "https://127.0.0.1:443"),
        ("https://127.0.0.1/qdrant", "https://127.0.0.1:443/qdrant"),
        ("https://127.0.0.1:6333", "https://127.0.0.1:6333"),
        ("http://127.0.0.1", "http://127.0.0.1:6333"),
    ],
)
def test_an_https_url_with_no_port_means_443(url, expected_url):
    """This only makes the client: nothing is sent."""
    with closing(ServerEngine(Settings(qdrant_url=url))) as engine:
        assert engine.client._client.rest_uri == expected_url


async def test_a_server_that_lost_its_data_is_reindexed(open_server_store, qdrant):
    store = await open_server_store()
    for user in ("a", "b"):
        await store.add("tea", user=user)
    qdrant.drop_collections()
    for _ in range(3):
        assert get_texts(await store.search("tea", user="a")) == ["tea"]
    assert await store.tidy()
    assert len(qdrant.points()) == 2


async def test_a_stalled_write_does_not_restore_a_deleted_vector(open_server_store, qdrant, monkeypatch):
    stalled_store = await open_server_store()
    other_store = await open_server_store()
    await other_store.add("coffee", user="u")
    apply_changes = ServerPartition.apply_changes
    stalled = threading.Event()
    release = threading.Event()

    def stall_once(*arguments):
        if not stalled.is_set():
            stalled.set()
            release.wait()
        apply_changes(*arguments)

    monkeypatch.setattr(ServerPartition, "apply_changes", stall_once)
    add_task = asyncio.create_task(stalled_store.add("tea", user="u"))
    await asyncio.to_thread(stalled.wait)
    await other_store.forget("u")
    release.set()
    await add_task
    assert qdrant.points() == []

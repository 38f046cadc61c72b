"""A Qdrant server's access rules and strict mode, for which `tests/support/qdrant.py` stands in."""

import pytest
import structlog.testing

from perdure import Agent, PerdureError
from perdure.services.search import server_engine
from tests.support.stores import get_texts


@pytest.fixture
def options(provider, qdrant):
    qdrant.scope = "shop-2"
    return {"embedder": "openai:size-16", "qdrant_url": qdrant.url, "qdrant_collection": "shop"}


@pytest.fixture
def start_worker(start_harness, options):
    return lambda: start_harness(Agent("a", memory=True), **options)


@pytest.fixture
async def collection(open_store, options):
    """Create the collection through `reindex`, as the error for a key without manage access advises."""
    await (await open_store(**options)).reindex()


async def test_a_key_that_cannot_create_the_missing_collection_is_refused_at_start(start_worker, qdrant):
    qdrant.access = "rw"
    with pytest.raises(PerdureError, match=r"no collection 'shop-2'.*perdure memory reindex.*manage access"):
        await start_worker()


async def test_the_check_leaves_no_collection_behind(start_worker, qdrant):
    await start_worker()
    assert qdrant.shards == {}


@pytest.mark.parametrize("access", ["rw", "prw"])
async def test_read_write_access_is_enough_for_an_existing_collection(open_store, options, collection, qdrant, access):
    qdrant.access = access
    store = await open_store(**options)
    memory = await store.add("green tea", user="u")
    qdrant.dispatch_request(
        ("PUT", "points"), "shop-2", {"points": [{"id": "1" * 32, "vector": {"meaning": [1] * 16}}]}
    )
    await store.reindex()
    assert get_texts(await store.search("tea", user="u")) == ["green tea"]
    assert qdrant.ids() == {memory.id}
    assert store.partitions.indexes.server_error is None
    assert qdrant.queries > 0


async def test_a_read_only_key_is_refused_at_start(start_worker, collection, qdrant):
    qdrant.access = "r"
    with pytest.raises(PerdureError, match=r"refused the key.*Forbidden.*read and write"):
        await start_worker()


async def test_a_key_that_cannot_create_a_missing_payload_index_is_refused_at_start(start_worker, collection, qdrant):
    qdrant.access = "prw"
    del qdrant.indexes["shop-2"]["tags"]
    with pytest.raises(PerdureError, match="refused the key"):
        await start_worker()


@pytest.mark.parametrize("collection_exists", [True, False])
@pytest.mark.parametrize(
    ("name", "value"),
    [("search_allow_exact", False), ("require_tenant_filter", True), ("max_query_limit", 100)],
)
async def test_a_strict_mode_that_refuses_requests_is_named(
    open_store, options, qdrant, name, value, collection_exists
):
    if collection_exists:
        await (await open_store(**options)).add("tea", user="u")
    qdrant.strict_mode = {"enabled": False, name: value}
    await open_store(**options)
    qdrant.strict_mode["enabled"] = True
    with pytest.raises(PerdureError, match=f"strict mode.*set {name} to"):
        await open_store(**options)
    assert len(qdrant.shards) == collection_exists


async def test_the_lowest_accepted_limits_of_strict_mode_admit_a_large_search(open_store, options, qdrant):
    qdrant.strict_mode = {"enabled": True, **server_engine._STRICT_MODE_MINIMUMS}
    store = await open_store(**options)
    labels = {"tags": ["drinks"], "conversation": "c", "source": "s"}
    memories = [{"text": f"w{number % 20} x{number} y{number % 37}", **labels} for number in range(900)]
    await store.add_many(memories, user="u")
    filters = {"min_importance": 1, "layers": ["semantic"], "since": "2020-01-01", "until": "2999-01-01", **labels}
    query = " ".join(f"w{number}" for number in range(20))
    assert len(await store.search(query, user="u", core=False, **filters)) == 10
    assert (qdrant.queries > 12) is True
    assert store.partitions.indexes.server_error is None


@pytest.mark.parametrize(
    ("attribute", "value", "cause"),
    [("access", "r", "Forbidden"), ("strict_mode", {"enabled": True, "search_allow_exact": False}, "Exact search")],
)
async def test_a_later_refusal_is_logged_once_as_an_error_and_not_as_an_outage(
    open_store, options, collection, qdrant, attribute, value, cause
):
    store = await open_store(**options)
    setattr(qdrant, attribute, value)
    with structlog.testing.capture_logs() as logs:
        await store.add("tea", user="u")
        for _ in range(2):
            assert get_texts(await store.search("tea", user="u")) == ["tea"]
    [line] = [line for line in logs if "Qdrant" in line["event"]]
    assert line["log_level"] == "error"
    assert (cause in line["error"]) is True

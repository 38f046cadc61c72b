"""Set TEST_QDRANT_URL to run the stores' tests against a Qdrant server, each in a collection of its own."""

import os
import uuid
from contextlib import AsyncExitStack

import pytest

from perdure import MemoryStore
from perdure.core.settings import Settings
from tests.support import http_mocks
from tests.support.qdrant import FakeQdrantServer


@pytest.fixture
async def open_store(tmp_path):
    """`await open_store(**settings)`. Stores share a database and nothing else, as processes do."""
    url = os.environ.get("TEST_QDRANT_URL")
    collection = f"test-{uuid.uuid4().hex}"
    server_indexes = []
    async with AsyncExitStack() as stack:

        async def open_memory_store(**options):
            options = {"home": tmp_path, "qdrant_url": url, "qdrant_collection": collection, **options}
            store = await stack.enter_async_context(MemoryStore.open(Settings(**options)))
            if url and options["qdrant_url"] == url:
                server_indexes.append(store.partitions.indexes)
            return store

        yield open_memory_store
        # A store goes on without its server, which must not pass for a test of the server.
        server_errors = [indexes.server_error for indexes in server_indexes if indexes.server_error]
        if server_indexes:
            await server_indexes[0].clear_server()
        assert server_errors == []


@pytest.fixture
async def store(open_store):
    return await open_store()


@pytest.fixture
async def provider(monkeypatch):
    """Serves the embedders `openai:size-N`."""
    provider = http_mocks.EmbeddingProvider()
    async with http_mocks.serve_http(provider.handle_request) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        yield provider


@pytest.fixture
async def qdrant(monkeypatch, tmp_path_factory):
    monkeypatch.setattr("perdure.services.search.index_manager.SERVER_RETRY_DELAY_SECONDS", 0)
    qdrant = FakeQdrantServer(tmp_path_factory.mktemp("qdrant"))
    async with http_mocks.serve_http(qdrant.handle_request) as qdrant.url:
        yield qdrant
    qdrant.drop_collections()


@pytest.fixture(params=["embedded", "server"])
def open_store_on_each_engine(request, open_store, provider):
    """As `open_store`, with a quick embedder, first on the engine in this process and then on a server."""
    url = request.getfixturevalue("qdrant").url if request.param == "server" else None
    stores = []

    async def open_on_engine(**options):
        stores.append(await open_store(**{"embedder": "openai:size-16", "qdrant_url": url, **options}))
        return stores[-1]

    yield open_on_engine
    assert [store.partitions.indexes.server_error for store in stores] == [None] * len(stores)


def get_texts(records):
    return [record.text for record in records]

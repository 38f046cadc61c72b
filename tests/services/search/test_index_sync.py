"""Synchronization of an index with the database, on both engines."""

import sqlite3
from contextlib import closing

import pytest

from tests.support.stores import get_texts


def copy_database(source, target):
    with closing(sqlite3.connect(source)) as source_connection, closing(sqlite3.connect(target)) as target_connection:
        source_connection.backup(target_connection)


@pytest.mark.parametrize("later_writes", [0, 2, 5])
async def test_an_index_that_is_ahead_of_a_restored_database_is_rebuilt(
    open_store_on_each_engine, tmp_path, later_writes
):
    """The database may have fewer changes than the index by then, as many, or more."""
    store = await open_store_on_each_engine()
    await store.add("tea kept", user="u")
    copy_database(tmp_path / "perdure.db", tmp_path / "backup.db")
    await store.add_many([{"text": "tea lost"}] * 2, user="u")
    assert len(await store.search("tea", user="u")) == 3
    copy_database(tmp_path / "backup.db", tmp_path / "perdure.db")
    await store.add_many([{"text": "tea later"}] * later_writes, user="u")
    hits = await store.search("tea", user="u", limit=1 + later_writes)
    assert sorted(get_texts(hits)) == ["tea kept", *["tea later"] * later_writes]


async def test_other_scopes_words_change_no_score(open_store_on_each_engine):
    store = await open_store_on_each_engine()
    texts = ["green tea", "green bicycle", "black tea", "green door", "a red door"]
    await store.add_many([{"text": text, "at": "2020-01-01"} for text in texts], user="u")
    baseline_hits = await store.search("green tea", user="u")
    await store.add_many([{"text": "tea"}] * 200 + [{"text": "milk"}] * 200, user="other")
    await store.search("tea", user="other")
    assert [hit.score for hit in await store.search("green tea", user="u")] == pytest.approx(
        [hit.score for hit in baseline_hits]
    )


async def test_a_store_with_no_index_is_indexed_with_progress_and_nothing_is_embedded_again(
    open_store, open_store_on_each_engine, provider
):
    writer = await open_store(embedder="openai:size-16", qdrant_url=None)
    await writer.add_many([{"text": f"note {number}"} for number in range(1001)], user="u")
    store = await open_store_on_each_engine()
    progress_reports = []
    store.partitions.indexes.progress = lambda *report: progress_reports.append(report)
    provider.received_texts.clear()
    assert get_texts(await store.search("note 777", user="u", limit=1)) == ["note 777"]
    assert provider.received_texts == ["note 777"]
    assert progress_reports == [("Indexing", indexed_count, 1001) for indexed_count in (0, 500, 1000)]

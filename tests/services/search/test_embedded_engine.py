"""Qdrant's engine in this process, on disk."""

import asyncio
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from perdure import MemoryStore, PerdureError
from perdure.core.encryption.keys import generate_key
from perdure.core.settings import Settings
from perdure.services.search import embedded_engine, index_sync, keywords
from perdure.store.schema import vectors
from tests.support.stores import get_texts


@pytest.fixture
def open_memory_store(provider, tmp_path):
    return lambda **overrides: MemoryStore.open(
        Settings(**{"home": tmp_path, "embedder": "openai:size-16", **overrides})
    )


@pytest.fixture
def indexed_texts(monkeypatch):
    """The texts that have been put into any index."""
    texts = []
    build_point = index_sync.build_point
    monkeypatch.setattr(
        index_sync, "build_point", lambda entry, *rest: texts.append(entry.text) or build_point(entry, *rest)
    )
    return texts


def list_index_directories(home):
    return sorted(path for path in (home / "index").iterdir() if path.is_dir())


async def test_a_new_process_indexes_only_what_is_new(open_memory_store, indexed_texts):
    for text in ("green tea", "black tea"):
        async with open_memory_store() as store:
            await store.add(text, user="u")
            assert get_texts(await store.search(text, user="u", limit=1)) == [text]
    assert indexed_texts == ["green tea", "black tea"]


async def test_another_process_does_not_block_the_index_while_running_or_after_a_kill(
    open_memory_store, tmp_path, indexed_texts
):
    program = """
import asyncio, perdure
async def main():
    async with perdure.MemoryStore.open() as store:
        print(len(await store.search("tea", user="u")), flush=True)
        input()
asyncio.run(main())
"""
    env = os.environ | {"PERDURE_HOME": str(tmp_path), "PERDURE_EMBEDDER": "openai:size-16"}
    async with open_memory_store() as store:
        await store.add("tea", user="u")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, env=env, **pipes)
        try:
            assert await process.stdout.readline() == b"1\n"
            assert get_texts(await store.search("tea", user="u")) == ["tea"]
        finally:
            process.kill()
            await process.wait()
        async with open_memory_store() as third:
            assert get_texts(await third.search("tea", user="u")) == ["tea"]
    assert len(list_index_directories(tmp_path)) == 2
    assert indexed_texts == ["tea"]


async def test_a_large_index_that_another_process_holds_is_copied(open_memory_store, indexed_texts, monkeypatch):
    monkeypatch.setattr(embedded_engine, "MIN_CHANGES_TO_COPY", 2)
    async with open_memory_store() as first, open_memory_store() as second:
        await first.add_many([{"text": "green tea"}, {"text": "bicycle"}], user="u")
        await first.search("tea", user="u")
        await first.add("black coffee", user="u")
        assert get_texts(await second.search("tea", user="u"))[0] == "green tea"
    assert indexed_texts == ["green tea", "bicycle", "black coffee"]


def corrupt_config(directory):
    for file in directory.rglob("*.json"):
        file.write_text("{")


CORRUPTIONS = {
    "lost": shutil.rmtree,
    "killed while writing": lambda directory: (directory / "mark").unlink(),
    "half a mark": lambda directory: (directory / "mark").write_text('["a'),
    "no shard": lambda directory: shutil.rmtree(directory / "shard"),
    "no segments": lambda directory: [shutil.rmtree(path) for path in directory.glob("shard/segments/*")],
    "unreadable": corrupt_config,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
async def test_a_damaged_index_is_rebuilt(open_memory_store, tmp_path, corruption):
    async with open_memory_store() as store:
        await store.add("tea", user="u")
        await store.search("tea", user="u")
    CORRUPTIONS[corruption](*list_index_directories(tmp_path))
    async with open_memory_store() as store:
        assert get_texts(await store.search("tea", user="u")) == ["tea"]


async def test_an_index_can_be_deleted_while_it_is_in_use(open_memory_store, tmp_path):
    async with open_memory_store() as store:
        for count in (1, 2, 3):
            await store.add("tea", user="u")
            assert len(await store.search("tea", user="u")) == count
            shutil.rmtree(tmp_path / "index")


@pytest.mark.parametrize("operation", ["forget", "delete", "correct"])
async def test_an_erased_vector_is_in_no_file_of_any_process(open_memory_store, tmp_path, operation):
    async with open_memory_store() as store, open_memory_store() as other_store:
        secret = await store.add("one two three four five six seven", user="u")
        [(vector,)] = await store.partitions.database.execute(vectors.select().with_only_columns(vectors.c.vector))
        vector = np.frombuffer(vector, "<f4").astype("<f2").tobytes()
        for open_store in (store, other_store):
            await open_store.search("one", user="u")

        def count_vector_copies():
            return sum(file.open("rb").read(4096).count(vector) for file in (tmp_path / "index").rglob("*.mmap"))

        assert count_vector_copies() == 2
        assert any(vector) is True
        operations = {"forget": lambda: store.forget("u"), "delete": lambda: store.delete(secret.id, user="u")}
        await operations.get(operation, lambda: store.correct(secret.id, text="eight", user="u"))()
        assert count_vector_copies() == 0
        assert get_texts(await other_store.search("one", user="u")) == (["eight"] if operation == "correct" else [])
        assert count_vector_copies() == 0


async def test_a_worker_on_another_machine_erases_its_index_when_it_tidies(open_memory_store, tmp_path):
    url = f"sqlite:///{tmp_path / 'perdure.db'}"
    async with (
        open_memory_store() as local_store,
        open_memory_store(home=tmp_path / "far", database_url=url) as remote_store,
    ):
        await local_store.add("tea", user="u")
        await remote_store.search("tea", user="u")
        await local_store.forget("u")
        assert len(list_index_directories(tmp_path / "far")) == 1
        await remote_store.tidy()
        assert list_index_directories(tmp_path / "far") == []


async def test_words_and_labels_are_hashed_with_a_key_that_is_encrypted(open_memory_store, tmp_path):
    async with open_memory_store(encryption_keys=generate_key()) as store:
        for user in ("a", "b"):
            await store.add("zebra", user=user, tags=["zebra"], source="zebra", conversation="zebra")
            assert len(await store.search("zebra", user=user, tags=["zebra"])) == 1
        salts = [state.salt async for page in store.partitions.tables.iterate_states() for state in page]
    assert len({keywords.embed_query("zebra", salt).indices[0] for salt in (*salts, "")}) == 3
    index = b"".join(file.open("rb").read(100_000) for file in (tmp_path / "index").rglob("*") if file.is_file())
    assert (keywords.hash_term(salts[0], "zebra").encode() in index) is True
    assert (b"zebra" in index) is False
    stored = index + b"".join(file.read_bytes() for file in tmp_path.glob("perdure.db*"))
    assert [salt for salt in salts if salt.encode() in stored] == []


async def test_many_scopes_at_once_stay_within_the_limits_on_directories(open_memory_store, tmp_path, monkeypatch):
    monkeypatch.setattr(embedded_engine, "MAX_OPEN_DIRECTORIES", 2)
    monkeypatch.setattr(embedded_engine, "MAX_STORED_DIRECTORIES", 3)
    users = [f"u{number}" for number in range(6)]
    async with open_memory_store() as store:
        for user in users:
            await store.add(f"tea of {user}", user=user)
        results = await asyncio.gather(*(store.search("tea", user=user) for user in users * 3))
        assert list(map(get_texts, results)) == [[f"tea of {user}"] for user in users * 3]
        await store.tidy()
        assert 3 <= len(list_index_directories(tmp_path)) <= 3 + 2


async def test_a_home_that_cannot_be_written_still_searches_and_forgets(open_memory_store, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    async with open_memory_store(home=f"{os.devnull}/home", database_url=f"sqlite:///{tmp_path / 'a.db'}") as store:
        await store.add("tea", user="u")
        assert get_texts(await store.search("tea", user="u")) == ["tea"]
        [temporary_directory] = tmp_path.glob("perdure-*")
        assert len(list_index_directories(temporary_directory)) == 1
        assert temporary_directory.stat().st_mode & 0o777 == 0o700
        await store.forget("u")
        assert list_index_directories(temporary_directory) == []


async def test_a_full_disk_is_named(open_memory_store, monkeypatch):
    monkeypatch.setattr("perdure.services.search.shard._MIN_FREE_BYTES", 2**70)
    async with open_memory_store() as store:
        await store.add("tea", user="u")
        with pytest.raises(PerdureError, match=r"disk is nearly full.*PERDURE_HOME"):
            await store.search("tea", user="u")

"""How search grows, with SQLite and the embedded engine: `python benchmarks/search.py SCENARIO [SIZE …]`.

`passages` and `memories` fill one collection or one user's scope, and then search it from a new process. `others` times
one user's 500 memories, alone and among those of other users. The texts are seeded, with words as unevenly common as
real ones. Stored vectors are random, since embedding so many takes hours. Queries go through the default embedder.
"""

import argparse
import asyncio
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from unittest import mock

import numpy as np
import psutil

from perdure import KnowledgeStore, MemoryStore
from perdure.core.settings import Settings
from perdure.services.search.billing import Payer

rng = np.random.default_rng(0)


def generate_text(word_count):
    """Return `word_count` words with a Zipf distribution."""
    return " ".join(f"w{number}" for number in rng.zipf(1.2, word_count) % 50_000)


def open_store(home):
    """Open a store on SQLite and the embedded engine in `home`."""
    return MemoryStore.open(Settings(home=home, database_url=None, qdrant_url=None))


async def generate_random_vectors(texts, *_):
    """Return a random unit vector for each of `texts`."""
    vectors = rng.standard_normal((len(texts), 384), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


async def fill_store(store, kind, count, user="measured"):
    """Add `count` passages or memories, and index them."""
    with (
        mock.patch.object(store.partitions.embedder, "embed", generate_random_vectors),
        tempfile.TemporaryDirectory() as directory,
    ):
        for start in range(0, count, 5000):
            numbers = range(start, min(count, start + 5000))
            if kind == "passages":
                Path(directory, f"{start}.txt").write_text("\n\n".join(generate_text(150) for _ in numbers))
            else:
                times = (
                    datetime(2025, 1, 1, tzinfo=UTC) + timedelta(hours=number // 20, minutes=number % 20)
                    for number in numbers
                )
                memories = [
                    {"text": generate_text(25), "at": timestamp, "importance": int(rng.integers(1, 11))}
                    for timestamp in times
                ]
                await store.add_many(memories, user=user)
        await (
            KnowledgeStore(store.partitions).load(directory) if kind == "passages" else store.search("w1", user=user)
        )


async def time_search(search):
    """Return the duration of one search, in milliseconds."""
    start_time = time.perf_counter()
    assert len(await search(generate_text(8), limit=10)) == 10
    return 1000 * (time.perf_counter() - start_time)


async def describe_warm_latency(search):
    """Time 60 searches, and describe their distribution."""
    times = [await time_search(search) for _ in range(60)]
    return f"median {median(times):.0f} ms, 95th percentile {quantiles(times, n=20)[-1]:.0f} ms"


async def search_in_new_process(kind, home):
    """What a new process sees. It has loaded the embedder, as it would for an empty store."""
    async with open_store(home) as store:
        await store.partitions.embedder.embed([generate_text(8)], Payer())
        search = (
            KnowledgeStore(store.partitions).search if kind == "passages" else partial(store.search, user="measured")
        )
        initial_rss = psutil.Process().memory_info().rss
        print(f"  first search {await time_search(search):.0f} ms; then {await describe_warm_latency(search)}")
        if kind == "passages":
            print(
                f"  as a tenant with documents of its own: {await describe_warm_latency(partial(search, tenant='t'))}"
            )
        for min_importance in (6, 10) if kind == "memories" else ():
            latency = await describe_warm_latency(partial(search, min_importance=min_importance))
            print(f"  filtered to {11 - min_importance} in 10: {latency}")
        print(f"  {(psutil.Process().memory_info().rss - initial_rss) / 1e6:.0f} MB more memory", flush=True)


async def measure_one_scope(kind, count):
    """Fill one scope, and time searches with and without another process holding its index."""
    with tempfile.TemporaryDirectory() as home:
        run_search_process = partial(subprocess.run, [sys.executable, __file__, kind, "--home", home], check=True)
        async with open_store(home) as store:
            start_time = time.perf_counter()
            await fill_store(store, kind, count)
            print(f"{count:,} {kind}, stored and indexed in {time.perf_counter() - start_time:.0f} s")
            (tenant_document := Path(home, "own.txt")).write_text("\n\n".join(generate_text(150) for _ in range(30)))
            await KnowledgeStore(store.partitions).load(tenant_document, tenant="t")
            print(" While another process holds the index:", flush=True)
            run_search_process()
        print(" Alone:", flush=True)
        run_search_process()


def copy_user(home, copies):
    """Give many more users the memories of the user `other`, in SQL, which is far quicker than adding them."""
    with closing(sqlite3.connect(Path(home, "perdure.db"))) as database, database:
        [[key]] = database.execute("SELECT DISTINCT shelf FROM perdure_memories WHERE user_id = 'other'")
        numbers = f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {copies})"
        for table, owner in (("perdure_shelves", "key"), ("perdure_vectors", "shelf"), ("perdure_memories", "shelf")):
            names = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
            values = (f"i || '-' || {name}" if name in ("id", owner) else name for name in names)
            database.execute(
                f"{numbers} INSERT INTO {table} SELECT {', '.join(values)} FROM n, {table} WHERE {owner} = ?", [key]
            )


async def measure_among_others(count):
    """The two stores take turns, so that a change in the machine's speed touches both."""
    with tempfile.TemporaryDirectory() as empty_home, tempfile.TemporaryDirectory() as full_home:
        async with open_store(empty_home) as small_store, open_store(full_home) as large_store:
            for store, user in ((small_store, "measured"), (large_store, "measured"), (large_store, "other")):
                await fill_store(store, "memories", 500, user)
            copy_user(full_home, count // 500)
            pairs = [
                [
                    await time_search(partial(searched_store.search, user="measured"))
                    for searched_store in (small_store, large_store)
                ]
                for _ in range(100)
            ]
    small_store_ms, large_store_ms = map(median, zip(*pairs, strict=True))
    print(
        f"500 memories: {small_store_ms:.0f} ms alone, "
        f"{large_store_ms:.0f} ms among {count:,} others, or {large_store_ms / small_store_ms:.2f} times"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=["passages", "memories", "others"])
    parser.add_argument("sizes", type=int, nargs="*")
    parser.add_argument("--home", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.home:
        asyncio.run(search_in_new_process(arguments.scenario, arguments.home))
    elif arguments.scenario == "others":
        asyncio.run(measure_among_others(*arguments.sizes or [1_000_000]))
    else:
        for size in arguments.sizes or [10_000, 100_000]:
            asyncio.run(measure_one_scope(arguments.scenario, size))

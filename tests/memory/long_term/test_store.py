import asyncio
import json
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from perdure import MemoryStore, PerdureError
from perdure.core.masking import Masking
from perdure.core.settings import Settings
from perdure.memory.long_term import records
from perdure.store.database import Database
from perdure.store.schema import memories, vectors
from tests.support.stores import get_texts

MAY = datetime(2023, 5, 8, tzinfo=UTC)
OCTOBER = datetime(2023, 10, 2, tzinfo=UTC)
FACTS = ["Is vegetarian and avoids meat", "Drives a red Volvo", "Has a beagle called Rex", "Works as a nurse"]


async def add_memories(store, *facts, **details):
    return await store.add_many([{"text": text, **details} for text in facts], user="u")


async def test_a_memory_is_found_by_meaning_by_keyword_and_by_date(store):
    await add_memories(store, *FACTS, "Ticket ZX-4471 is open", "Ticket ZX-9082 is open", "喜欢喝乌龙茶", "住在北京")
    await store.add("Went hiking", user="u", source="D1:3", at=MAY)
    await store.add("Went hiking", user="u", source="D9:1", at=OCTOBER)

    async def get_top_hit(query):
        return (await store.search(query, user="u", limit=1))[0]

    assert (await get_top_hit("What food should I cook?")).text == FACTS[0]
    assert (await get_top_hit("pet dog")).text == FACTS[2]
    assert (await get_top_hit("ZX-9082")).text == "Ticket ZX-9082 is open"
    assert (await get_top_hit("他爱什么茶")).text == "喜欢喝乌龙茶"
    assert (await get_top_hit("hikes in May 2023")).source == "D1:3"
    assert (await get_top_hit("hikes in October")).source == "D9:1"


async def test_an_answer_is_found_through_the_question_just_before_it(store):
    await add_memories(store, *FACTS, "Likes loud concerts", at=OCTOBER)
    await add_memories(store, "Ana: Which instrument do you play?", "Bo: That old thing in the hall, daily.", at=MAY)
    hits = await store.search("Which instrument is played?", user="u", limit=2)
    assert [hit.at for hit in hits] == [MAY, MAY]
    assert hits[0].score > hits[1].score


async def test_filters_narrow_search_and_list_alike(open_store_on_each_engine, database_url):
    store = await open_store_on_each_engine(database_url=database_url)
    await add_memories(
        store, "tea one", at=MAY, importance=9, tags=["drink", "hot"], conversation="c1", source="s", core=True
    )
    await add_memories(store, "tea two", at=OCTOBER, layer="episodic", tags=["drink"])
    await add_memories(store, "tea three", layer="working", importance=1)
    for filters, expected in [
        ({"layers": ["episodic"]}, ["tea two"]),
        ({"layers": ["working"]}, ["tea three"]),
        ({"min_importance": 9}, ["tea one"]),
        ({"tags": ["drink", "hot"]}, ["tea one"]),
        ({"conversation": "c1"}, ["tea one"]),
        ({"source": "s"}, ["tea one"]),
        ({"core": True}, ["tea one"]),
        ({"core": False, "layers": ["semantic", "episodic"]}, ["tea two"]),
        ({"until": OCTOBER}, ["tea one"]),
        ({"since": OCTOBER, "until": datetime(2024, 1, 1, tzinfo=UTC)}, ["tea two"]),
        ({"tags": ["cold"]}, []),
    ]:
        assert get_texts(await store.search("tea", user="u", **filters)) == expected
        assert get_texts(await store.list(user="u", **filters)) == expected
    assert sorted(get_texts(await store.search("tea", user="u"))) == ["tea one", "tea two"]
    assert get_texts(await store.list(user="u")) == ["tea three", "tea two", "tea one"]


@pytest.mark.parametrize("filler_count", [0, 300])
async def test_of_two_equally_relevant_memories_the_more_important_or_else_the_newer_is_first(
    open_store_on_each_engine, filler_count
):
    store = await open_store_on_each_engine()
    await add_memories(store, *(f"note {number}" for number in range(filler_count)))
    for text, first, second in [
        ("likes green tea", {"importance": 6}, {"importance": 5}),
        ("drives a car", {"at": OCTOBER}, {"at": MAY}),
        ("has a dog", {"importance": 6, "at": MAY}, {"importance": 5, "at": datetime.now(UTC)}),
    ]:
        for user, order in (("u", (first, second)), ("v", (second, first))):
            await store.add_many(
                [{"text": text, "data": {"first": fields is first}, **fields} for fields in order], user=user
            )
            assert [hit.data["first"] for hit in await store.search(text, user=user, limit=2)] == [True, False]


async def test_importance_decides_between_near_matches_and_does_not_outweigh_relevance(store):
    await add_memories(store, "Is allergic to peanuts", importance=10)
    await add_memories(store, "Is allergic to pollen", "Drives a red Volvo", importance=2)
    assert get_texts(await store.search("What allergies do they have?", user="u"))[0] == "Is allergic to peanuts"
    assert get_texts(await store.search("Which car do they drive?", user="u"))[0] == "Drives a red Volvo"
    assert get_texts(await store.search("hay fever and pollen", user="u"))[0] == "Is allergic to pollen"


async def test_filters_apply_before_the_candidate_limit(open_store, provider):
    store = await open_store(embedder="openai:size-16")
    await add_memories(store, *["green tea"] * 600, at=MAY)
    await add_memories(store, "bicycle", tags=["rare"])
    assert get_texts(await store.search("green tea", user="u", tags=["rare"])) == ["bicycle"]
    assert len({memory.id for memory in await store.list(user="u")}) == 601


async def test_the_token_limit_skips_oversized_memories(store):
    await add_memories(store, "tea " * 200, "Likes tea", "Drives a Volvo")
    assert get_texts(await store.search("tea", user="u", tokens=5)) == ["Likes tea"]
    assert await store.search("tea", user="u", tokens=0) == []


async def test_writes_with_one_key_store_one_memory_even_at_once(open_store, database_url):
    stores = [await open_store(database_url=database_url) for _ in range(3)]
    stored_memories = await asyncio.gather(
        *(store.add(f"try {index}", user="u", key="k") for index, store in enumerate(stores))
    )
    assert stored_memories == await stores[0].list(user="u") * 3
    assert (await stores[0].add("theirs", user="other", key="k")).text == "theirs"


async def test_supersede_keeps_the_old_memory_out_of_search_results(open_store, database_url):
    store = await open_store(database_url=database_url)
    lyon, *_ = await add_memories(store, "I live in Lyon", *FACTS, at=MAY)
    assert (await store.nearest("I moved to Oslo", user="u"))[0].id == lyon.id
    for _ in range(2):
        oslo = await store.supersede(lyon.id, "I moved to Oslo", user="u", at=OCTOBER, key="task-1")
    texts = get_texts(await store.search("Which city do I live in?", user="u"))
    assert texts[0] == "I moved to Oslo"
    assert len(texts) == 5
    superseded = await store.get(lyon.id, user="u")
    assert superseded.text == "I live in Lyon"
    assert superseded.at == MAY
    assert superseded.superseded_at == OCTOBER
    assert superseded.superseded_by == oslo.id
    assert superseded in await store.list(user="u", superseded=True)
    assert superseded not in await store.list(user="u")


async def test_an_older_fact_that_arrives_late_does_not_replace_a_newer_one(store):
    (oslo,) = await add_memories(store, "I moved to Oslo", at=OCTOBER)
    assert (await store.supersede(oslo.id, "I live in Lyon", user="u", at=MAY)).superseded_by == oslo.id
    assert get_texts(await store.search("Lyon", user="u")) == ["I moved to Oslo"]


async def test_similarity_tells_a_repeat_from_another_fact(store):
    await add_memories(store, *FACTS)
    duplicate, unrelated = await store.nearest("Owns a beagle named Rex", user="u", limit=2)
    assert duplicate.text == FACTS[2]
    assert duplicate.similarity > 0.8 > 0.4 > unrelated.similarity


async def test_a_process_sees_what_others_add_correct_and_delete(open_store, database_url):
    reader = await open_store(database_url=database_url)
    writer = await open_store(database_url=database_url)
    car, dog = await add_memories(writer, "Drives a Volvo", "Has a beagle")
    assert len(await reader.search("car", user="u")) == 2
    await writer.correct(car.id, user="u", text="Plays the cello")
    await writer.delete(dog.id, user="u")
    (note,) = await add_memories(writer, "Works as a nurse", layer="working")
    (hit,) = await reader.search("Plays the cello", user="u")
    assert hit.text == "Plays the cello"
    assert hit.similarity == pytest.approx(1, abs=0.01)
    await writer.correct(note.id, user="u", layer="semantic")
    assert get_texts(await reader.search("hospital", user="u")) == ["Works as a nurse", "Plays the cello"]
    assert await writer.forget("u") == 2
    assert await reader.search("cello", user="u") == []
    await add_memories(writer, "Starts again")
    assert get_texts(await reader.search("cello", user="u")) == ["Starts again"]


async def test_a_write_that_commits_late_is_not_skipped(open_store, postgres):
    url = postgres.create_database()
    reader = await open_store(database_url=url)
    writer = await open_store(database_url=url)
    (first,) = await add_memories(writer, "first")
    write_started = asyncio.Event()
    may_commit = asyncio.Event()

    async def delete_and_block(write):
        await write.delete_entries(memories, [first.id])
        write_started.set()
        await may_commit.wait()

    blocked_write = asyncio.create_task(writer.partitions.write(records.get_partition_key(None, "u"), delete_and_block))
    await write_started.wait()
    second_write = asyncio.create_task(add_memories(writer, "second"))
    assert get_texts(await reader.search("any", user="u")) == ["first"]
    may_commit.set()
    await asyncio.gather(blocked_write, second_write)
    assert get_texts(await reader.search("any", user="u")) == ["second"]


async def test_deleted_text_is_gone_from_the_files(store, tmp_path):
    corrected, deleted, _ = await add_memories(store, "zebrawrong", "zebradeleted " * 1000, "zebrakept")
    await store.add("zebraforgotten", user="zebrauser")
    await store.correct(corrected.id, user="u", text="right")
    assert await store.delete(deleted.id, "nonsense\0", user="u") == 1
    await store.forget("zebrauser")
    file_bytes = b"".join(file.read_bytes() for file in tmp_path.glob("perdure.db*"))
    words = ["wrong", "deleted", "kept", "forgotten", "user"]
    assert [word for word in words if f"zebra{word}".encode() in file_bytes] == ["kept"]
    assert len(await store.partitions.database.execute(vectors.select().where(vectors.c.vector.is_not(None)))) == 2


async def test_secrets_reach_neither_the_embedder_nor_the_database(open_store, provider):
    store = await open_store(embedder="openai:size-16")
    secret = "card 4111 1111 1111 1111 for ORD-123456"
    stored = await store.add(secret, user="u", data={"password": "x"})
    assert stored.text == "card [card number] for ORD-123456"
    assert stored.data == {"password": "[password]"}
    await store.correct(stored.id, user="u", text=secret)
    await store.search(secret, user="u")
    assert provider.received_texts == [stored.text] * 3
    assert (await store.masked_by(Masking(enabled=False)).add(secret, user="u")).text == secret


async def test_odd_text_is_stored_and_exported(open_store, database_url):
    store = await open_store(database_url=database_url)
    await store.add("a\0b \ud800 '; --", user="ü %", at=datetime(2023, 5, 8), data={"n": [1]})  # noqa: DTZ001
    assert get_texts(await store.search("\0\ud800", user="ü %")) == ["a\0b \ufffd '; --"]
    (exported,) = json.loads(json.dumps(await store.export(user="ü %")))
    assert exported["at"] == "2023-05-08T00:00:00Z"
    assert exported["data"] == {"n": [1]}
    assert exported["user"] == "ü %"
    assert await store.search(" ", user="ü %") == []


@pytest.mark.parametrize(
    ("operation", "expected_message"),
    [
        (lambda store: store.add(" ", user="u"), "text: must not be empty"),
        (lambda store: store.add("x" * 20_001, user="u"), "load it as knowledge"),
        (lambda store: store.add("x", user=""), "user"),
        (lambda store: store.add("x", user=7), "user"),
        (lambda store: store.add("x", importance=11), "importance"),
        (lambda store: store.add("x", tags="one"), "tags"),
        (lambda store: store.add("x", at="soon"), "at"),
        (lambda store: store.add("x", colour="red"), "colour: unknown field"),
        (lambda store: store.add("x", data={"f": print}), "data"),
        (lambda store: store.add("x", user="u", layer="lesson"), "no user"),
        (lambda store: store.search("x", layers=["sensory"]), "layers"),
        (lambda store: store.search("x", limit=0), "limit"),
        (lambda store: store.search(None), "query"),
        (lambda store: store.correct("a", at=MAY), "Cannot correct at"),
    ],
)
async def test_bad_input_is_named(store, operation, expected_message):
    with pytest.raises(PerdureError, match=expected_message):
        await operation(store)


async def test_a_store_on_an_open_database_leaves_it_open(tmp_path):
    settings = Settings(home=tmp_path)
    async with Database.open(settings) as database:
        async with MemoryStore.open(settings, database=database) as store:
            await store.add("Check the order first", tenant="acme", layer="lesson")
            assert len(await store.search("order", tenant="acme", layers=["lesson"])) == 1
        assert len(await database.execute(memories.select())) == 1


def test_a_store_that_is_not_searched_loads_neither_qdrant_nor_an_embedder(tmp_path):
    program = """
import asyncio, sys, perdure
async def main():
    async with perdure.MemoryStore.open() as store:
        await store.search("tea", user="new"), await store.forget("u"), await store.tidy()
asyncio.run(main())
print({"qdrant_client", "fastembed", "pydantic_ai"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "set()\n"


async def test_supersede_inherits_importance_and_core(store):
    [superseded] = await add_memories(store, "Is allergic to peanuts", importance=9, core=True)
    replacement = await store.supersede(superseded.id, "Is allergic to all nuts", user="u")
    assert replacement.importance == 9
    assert replacement.core is True
    assert replacement.expires_at is None
    latest = await store.supersede(replacement.id, "Has outgrown the allergy", user="u", core=False, importance=2)
    assert latest.importance == 2
    assert latest.core is False


async def test_an_id_prefix_identifies_a_memory(store):
    first, second = await add_memories(store, "Drives a Volvo", "Has a beagle")
    assert await store.get(first.id[:12], user="u") == first
    assert await store.get(first.id[:3], user="u") is None
    await store.correct(first.id[:12], text="Drives a Saab", user="u")
    assert get_texts(await store.search("Saab", user="u", limit=1)) == ["Drives a Saab"]
    with pytest.raises(PerdureError, match="each id by itself"):
        await store.delete([first.id], user="u")
    assert await store.delete("", first.id[:12], user="u") == 1
    assert await store.list(user="u") == [second]

"""Expiry archives a memory. Only `retention_days` or an explicit call deletes it."""

from datetime import timedelta

import pytest

from perdure import Agent, Memory, MemoryStore, PerdureError
from perdure.core.utils.clock import get_utc_now
from tests.support.memory import MemoryScript, list_memories, run_until_settled
from tests.support.stores import get_texts


@pytest.fixture
def set_clock_offset(monkeypatch):
    return lambda days: monkeypatch.setattr(
        "perdure.store.memories.get_utc_now", lambda: get_utc_now() + timedelta(days=days)
    )


async def search_all_texts(store):
    return sorted(get_texts(await store.search("any", user="u")))


async def test_a_memory_is_archived_a_year_after_its_last_use_and_can_be_restored(
    open_store_on_each_engine, database_url, set_clock_offset
):
    store = await open_store_on_each_engine(database_url=database_url)
    entries = [{"text": text, "source": "first", "at": "2020-01-01"} for text in ("plain", "said again", "used")]
    entries += [{"text": "core", "core": True}, {"text": "lasting", "lifetime_days": None}]
    unused, repeated, used, *_ = await store.add_many(entries, user="u")
    set_clock_offset(300)
    assert await store.reinforce(repeated.id, user="u", source="first") == repeated
    reinforced = await store.reinforce(repeated.id, user="u", source="second", importance=8)
    assert reinforced.reinforced_by == ["second"]
    assert reinforced.importance == 8
    await store.renew([used])
    set_clock_offset(366)
    assert await store.reinforce(repeated.id, user="u", source="second") == reinforced
    assert await search_all_texts(store) == ["core", "lasting", "said again", "used"]
    set_clock_offset(36_500)
    assert await store.tidy()
    assert (
        await search_all_texts(store)
        == sorted(get_texts(await store.list(user="u", archived=False)))
        == ["core", "lasting"]
    )
    assert sorted(get_texts(await store.list(user="u", archived=True))) == ["plain", "said again", "used"]
    assert len(await store.list(user="u")) == len(await store.export(user="u")) == 5
    archived = await store.get(unused.id, user="u")
    assert archived.archived_at == unused.expires_at
    assert archived.expires_at == unused.expires_at

    assert (
        await store.restore(unused.id, user="other") is await store.reinforce(unused.id, user="u", source="s") is None
    )
    await store.correct(unused.id, user="u", text="corrected")
    assert await search_all_texts(store) == ["core", "lasting"]
    assert (await store.restore(unused.id, user="u")).archived_at is None
    assert await search_all_texts(store) == ["core", "corrected", "lasting"]
    set_clock_offset(36_866)
    assert await search_all_texts(store) == ["core", "lasting"]
    assert await store.forget("u") == 5


async def test_a_retention_deletes_what_stays_archived_for_so_long(store, set_clock_offset):
    entries = [{"text": text, "lifetime_days": 10, "retention_days": 5} for text in ("left", "restored")]
    _, restored = await store.add_many(entries, user="u")
    set_clock_offset(14)
    await store.restore(restored.id, user="u")
    assert get_texts(await store.list(user="u", archived=True)) == ["left"]
    set_clock_offset(16)
    assert get_texts(await store.list(user="u")) == ["restored"]
    set_clock_offset(30)
    await store.tidy()
    assert await store.scopes() == []


async def test_an_agent_sets_the_lifetimes_and_renews_what_it_recalls(start_harness, set_clock_offset):
    options = Memory(fact_days=100, episode_days=7, retention_days=500, min_similarity=0.3)
    harness = await start_harness(Agent("a", memory=options), MemoryScript(facts={"Oslo": [("Lives in Oslo", 6)]}))
    await run_until_settled(harness, "I live in Oslo.")
    await harness.remember("Has a beagle", user="ann", lifetime_days=100)
    [episode] = await list_memories(harness, "episodic")
    assert episode.lifetime_days == 7
    assert episode.deletes_at - episode.expires_at == timedelta(days=500)
    set_clock_offset(90)
    await run_until_settled(harness, "Which city do I live in?")
    set_clock_offset(150)
    assert get_texts(await list_memories(harness, "semantic", archived=False)) == ["Lives in Oslo"]
    async with MemoryStore.open(harness.settings) as store:
        assert len(await store.list(user="ann", archived=True)) == 3


@pytest.mark.parametrize("days", [0, -1, 1e9, "soon", float("nan")])
async def test_a_bad_lifetime_is_named(store, days):
    with pytest.raises(PerdureError, match="lifetime_days"):
        await store.add("tea", lifetime_days=days)
    with pytest.raises(PerdureError, match="fact_days"):
        Memory(fact_days=days)

import itertools
import random

import pytest

from tests.support.stores import get_texts

# Names that collide under key concatenation, LIKE matching or a truthiness test.
NAMES = [None, "None", "null", "a", "A", "a ", "%", "a:a"]


@pytest.mark.parametrize(
    ("database_url", "index"), [("sqlite", "default"), ("pgbouncer", "server")], indirect=["database_url"]
)
async def test_no_sequence_of_calls_crosses_a_scope(open_store, provider, qdrant, database_url, index):
    """Compare each scope with `expected_by_scope` after random calls, many of which use another scope's id or key."""
    options = {"qdrant_url": qdrant.url} if index == "server" else {}
    stores = [await open_store(embedder="openai:size-8", database_url=database_url, **options) for _ in range(2)]
    rng = random.Random(f"{index} {database_url[:6]}")
    tenants = [None, *rng.sample(NAMES[1:], 2)]
    users = [None, *rng.sample(NAMES[1:], 2)]
    expected_by_scope = {scope: {} for scope in itertools.product(tenants, users)}
    ids = ["none"]

    for step in range(100):
        store = rng.choice(stores)
        (tenant, user) = rng.choice(list(expected_by_scope))
        memory_id = rng.choice(ids[-8:])
        scope = {"tenant": tenant, "user": user}
        expected_texts = expected_by_scope[tenant, user]
        text = f"secret {step}"
        match rng.choices(["add", "correct", "delete", "supersede", "reinforce", "forget"], [8, 3, 3, 3, 2, 1])[0]:
            case "add":
                added = await store.add(text, key=rng.choice([None, "shared"]), **scope)
                assert added.text == expected_texts.setdefault(added.id, text) or added.superseded_at
                ids.append(added.id)
                if added.superseded_at:
                    del expected_texts[added.id]
            case "correct":
                corrected = await store.correct(memory_id, text=text, **scope)
                assert (corrected is not None and not corrected.superseded_at) == (memory_id in expected_texts)
                expected_texts.update({memory_id: text} if memory_id in expected_texts else {})
            case "delete":
                await store.delete(memory_id, **scope)
                expected_texts.pop(memory_id, None)
            case "supersede":
                expected_texts[(await store.supersede(memory_id, text, **scope)).id] = text
                expected_texts.pop(memory_id, None)
            case "reinforce":
                for result in (
                    await store.reinforce(memory_id, source=text, **scope),
                    await store.get(memory_id, **scope),
                ):
                    assert result is None or (result.tenant, result.user) == (tenant, user)
            case "forget":
                await store.forget(user, tenant=tenant)
                expected_texts.clear()
        for tenant, user in expected_by_scope if step % 25 == 24 else [rng.choice(list(expected_by_scope))]:
            store = rng.choice(stores)
            scope = {"tenant": tenant, "user": user, "limit": 100}
            for result in (await store.search("secret", **scope), await store.list(**scope)):
                assert sorted(get_texts(result)) == sorted(expected_by_scope[tenant, user].values())

    assert sum(map(bool, expected_by_scope.values())) > 4
    assert bool(qdrant.queries) == (index == "server")

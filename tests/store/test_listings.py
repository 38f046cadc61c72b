"""Compares listings and usage totals with a Python reference implementation, over random rows."""

import itertools
import random
from collections import Counter
from datetime import timedelta

import pytest

from perdure.core.settings import Settings
from perdure.core.utils.clock import get_utc_now
from perdure.store import listings
from perdure.store.actions import EmbeddingAction, ModelAction, WaitAction
from perdure.store.conversations import Conversation, ConversationId
from perdure.store.database import Database
from perdure.store.ledger import Ledger
from perdure.store.listings import ConversationFilter, ListingStore, TaskFilter, WaitFilter
from perdure.store.ownership import OMITTED
from perdure.store.retention import ExpiredTask, RetentionStore
from perdure.store.schema import turns
from perdure.store.spending import SpendingFilter, get_spending
from perdure.store.tasks import TaskRecord, TaskStore

LABELS = [None, {"job": "a"}, {"job": "b", "n": "a"}, {"n": "100%"}]
FILTERS = [
    dict(zip(("tenant", "agent", "labels"), values, strict=True))
    for values in itertools.product([OMITTED, None, "acme"], [None, "desk", "member"], [*LABELS, {"job": "none"}])
]


@pytest.fixture
async def database(database_url):
    async with Database.open(Settings(database_url=database_url)) as database:
        yield database


async def insert_task_tree(database, number, *, copies_root_columns=True, **task_fields):
    """Insert a turn whose member has a model call and a wait. Without `copies_root_columns`, they lack the copy."""
    key = f"k{number:02}"
    started_at = get_utc_now() + timedelta(seconds=number)
    common_fields = {"root": key, "root_id": key, "definition": "d", "task_queue": "q", "started_at": started_at}
    root = await TaskStore(database).record_start(TaskRecord(key=key, id=key, **common_fields, **task_fields))
    await TaskStore(database).record_start(
        TaskRecord(key=f"{key}m", id=key, parent=key, **common_fields, **task_fields | {"agent": "member"})
    )
    await Conversation(database, ConversationId(root.tenant, root.user, key)).enqueue_turn(key, key, "Go.", started_at)
    action_fields = {
        "task": f"{key}m",
        "root": key,
        "path": "1",
        "tenant": root.tenant,
        "user": root.user,
        "started_at": started_at,
    }
    model_call = ModelAction(key=f"{key}c", name="m", input_tokens=2**number, **action_fields)
    for action in model_call, WaitAction(key=f"{key}w", name="approval", status="pending", **action_fields):
        if copies_root_columns:
            await Ledger(database).record_action(action)
        else:
            await Ledger(database).insert_without_notifying([action])
    return root


def matches_filter(task, tenant, agent, labels):
    has_labels = (labels or {}).items() <= (task.labels or {}).items()
    return tenant in (OMITTED, task.tenant) and agent in (None, task.agent) and has_labels


@pytest.fixture
async def root_tasks(database, monkeypatch):
    """24 random task trees. Each uses a different power of two in tokens, so a sum identifies its terms."""
    monkeypatch.setattr(listings, "_NARROW_FILTER_MAX_ROWS", 9)  # so that only some filters count as selective
    random_generator = random.Random(1)
    choices = {"tenant": ["acme", "zeta", None], "agent": ["desk", "team"], "labels": LABELS, "priority": [None, 3, 5]}
    inserted_tasks = []
    for number in range(24):
        task_fields = {name: random_generator.choice(values) for name, values in choices.items()}
        inserted_tasks.append(await insert_task_tree(database, number, copies_root_columns=number % 3, **task_fields))
    return inserted_tasks


def count_tokens(task_keys):
    return sum(2 ** int(key.removeprefix("k")) for key in task_keys)


async def test_every_filter_matches_the_reference(database, root_tasks):
    listing_store = ListingStore(database)
    for filter_fields in FILTERS:
        expected_keys = [task.key for task in root_tasks if matches_filter(task, **filter_fields)]
        tasks = await listing_store.list_tasks(TaskFilter(**filter_fields), 50)
        last_turns = await listing_store.list_conversations(ConversationFilter(**filter_fields), 50)
        waits = await listing_store.list_waits(WaitFilter(**filter_fields), 50)
        spending = await get_spending(database, SpendingFilter(**filter_fields))
        assert [task.key for task in tasks] == expected_keys[::-1], filter_fields
        assert [turn.key for turn in last_turns] == expected_keys[::-1], filter_fields
        assert [wait.root for wait in waits] == expected_keys, filter_fields
        assert spending.tokens == count_tokens(expected_keys), filter_fields


async def test_the_priority_filter_treats_a_missing_priority_as_the_default(database, root_tasks):
    for priority in (1, 3, 5):
        expected_keys = [task.key for task in root_tasks if (task.priority or 3) == priority]
        tasks = await ListingStore(database).list_tasks(TaskFilter(priority=priority), 50)
        spending = await get_spending(database, SpendingFilter(priority=priority))
        assert [task.key for task in tasks] == expected_keys[::-1]
        assert spending.tokens == count_tokens(expected_keys)


async def test_every_grouping_matches_the_reference(database, root_tasks):
    groupings = ("agent", "priority", "label:job", "label:n", "label:none")
    for grouping, filter_fields in itertools.product(groupings, FILTERS[:3]):
        expected_tokens = Counter()
        for task in (task for task in root_tasks if matches_filter(task, **filter_fields)):
            group_names = {f"label:{name}": value for name, value in (task.labels or {}).items()}
            group_names |= {"agent": task.agent, "priority": task.priority or 3}
            expected_tokens[group_names.get(grouping)] += count_tokens([task.key])
        groups = (await get_spending(database, SpendingFilter(**filter_fields), grouping)).groups
        actual_tokens = {name: spending.tokens for name, spending in groups.items()}
        assert actual_tokens == expected_tokens, (grouping, filter_fields)


async def test_each_conversation_is_listed_by_its_last_turn_after_random_operations(database):
    random_generator = random.Random(2)
    listing_store = ListingStore(database)
    conversation_ids = [("t", "ann", "c"), (None, "ann", "c"), ("t", None, "c", "desk"), ("t", None, "c", "team")]
    keys_by_conversation = {Conversation(database, ConversationId(*id_fields)): [] for id_fields in conversation_ids}
    for number in range(100):
        conversation, keys = random_generator.choice(list(keys_by_conversation.items()))
        operation = random_generator.choice(["add", "end", "end", "end again", "remove", "prune"])
        key = f"k{number}"
        if operation in ("add", "end") or not keys:
            keys.append(key)
            if operation == "add":
                await conversation.enqueue_turn(key, key, "Go.", get_utc_now())
            else:
                await conversation.end_turn(key, key, "Go.", "", "completed")
        elif operation == "end again":
            await conversation.try_start_turn(key := random_generator.choice(keys))
            await conversation.end_turn(key, key, "Go.", "", "completed")
        elif operation == "remove":
            await conversation.delete_turn(keys.pop())
        else:
            expired_fields = dict.fromkeys(ExpiredTask._fields) | {
                "tenant": conversation.id.tenant,
                "user": conversation.id.user,
            }
            await RetentionStore(database).delete_tasks(
                [ExpiredTask(**expired_fields | {"key": keys.pop(), "conversation": "c"})]
            )
        turn_lists = filter(None, [await candidate.list_turns() for candidate in keys_by_conversation])
        expected_rows = [
            (*max((turn.ended_at, turn.key) for turn in conversation_turns), len(conversation_turns))
            for conversation_turns in turn_lists
        ]
        listed_rows = await listing_store.list_conversations(ConversationFilter(), 50)
        assert [(row.ended_at, row.key, row.turn_count) for row in listed_rows] == sorted(expected_rows, reverse=True)
    assert await database.execute(turns.select().where(turns.c.superseded))


async def test_a_call_without_a_task_is_grouped_under_no_agent(database):
    await Ledger(database).record_action(
        EmbeddingAction(key="e", task="", root="", path="embed", name="m", input_tokens=5)
    )
    await insert_task_tree(database, 0, agent="desk")
    groups = (await get_spending(database, SpendingFilter(), "agent")).groups
    assert [(name, spending.tokens) for name, spending in groups.items()] == [("desk", 1), (None, 5)]


@pytest.mark.parametrize("length", [125, 255])
async def test_the_longest_names_and_the_most_labels_fit_the_indexes(database, length):
    random_generator = random.Random(1)

    def generate_name():
        """Return `length` random four-byte characters, which PostgreSQL cannot compress."""
        return "".join(chr(random_generator.randrange(0x20000, 0x2A000)) for _ in range(length))

    tenant = generate_name()
    user = generate_name()
    labels = {f"l{number}": str(number) for number in range(20)}
    await insert_task_tree(database, 3, agent="a" * 64, tenant=tenant, user=user, labels=labels)
    groups = (await get_spending(database, SpendingFilter(tenant=tenant, labels=labels), "label:l19")).groups
    assert {name: spending.tokens for name, spending in groups.items()} == {"19": 8}

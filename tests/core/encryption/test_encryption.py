import asyncio
import uuid
import zlib
from dataclasses import replace

import pytest
import temporalio.client
from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import PayloadCodec
from temporalio.worker import Replayer, Worker

from perdure import Agent, Client, PerdureError, PerdurePlugin, TaskFailed, tool
from perdure.core.encryption.keys import DecryptionError, KeyRing
from perdure.core.settings import Settings
from perdure.store import key_rotation
from perdure.store.database import Database
from perdure.store.schema import tasks
from perdure.store.tasks import TaskRecord, TaskStore
from perdure.testing import ScriptedModel, call
from tests.support.at_rest import (
    KEY,
    MARKER,
    OTHER_KEY,
    build_command_env,
    dump_database,
    fetch_history_events,
    find_events_containing,
)
from tests.support.at_rest import desk as desk
from tests.support.commands import assert_refused
from tests.support.processes import wait_until


def test_what_format_1_wrote_stays_readable():
    keys = KeyRing("AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=")
    ciphertext = "enc1:b4e686da:Brnt77zshmBEJBcc2kr4qCWRrkZJRJdoomtyqZbrFsb38Q=="
    assert keys.decode_column(ciphertext) == b'"kept"'
    assert keys.encode_column(b'"kept"') != keys.encode_column(b'"kept"')
    for tampered, expected_message in [
        (ciphertext[:-8] + "AAAAAAAA", "was changed"),
        (ciphertext.replace("enc1", "enc2"), "Upgrade"),
    ]:
        with pytest.raises(DecryptionError, match=expected_message):
            keys.decode_column(tampered)


async def test_neither_history_nor_database_contains_plaintext(start_harness, desk, database_url, temporal):
    def raise_marker(answer):
        raise RuntimeError(MARKER)

    team = Agent(name="team", strategy="pipeline", members=[desk])
    replies = [[MARKER, call("look", what=MARKER)], call("pay", note=MARKER), MARKER, MARKER]
    app = [team, Agent(name="broken", instructions=MARKER, checks=[raise_marker])]
    harness = await start_harness(app, *replies, encryption_keys=KEY, database_url=database_url)
    task = await harness.start(MARKER, agent="team", user="u", conversation="c", context={"at": MARKER})
    [pending] = await harness.pending(task)
    await task.steer(MARKER)
    await task.respond(pending.id, "approve", MARKER)
    assert (await task.result()).answer == MARKER
    assert [message.text for message in await harness.client.messages("c", user="u")] == [MARKER] * 2
    with pytest.raises(TaskFailed, match=MARKER):
        await harness.run(MARKER, agent="broken", id=(failed_task_id := uuid.uuid4().hex))

    for workflow_id in (task.id, failed_task_id):
        assert find_events_containing(MARKER, await fetch_history_events(harness.client.temporal, workflow_id)) == []
    assert MARKER not in await dump_database(harness.plugin.runtime.database)

    plain_client = await temporalio.client.Client.connect(temporal.address)
    history = await plain_client.get_workflow_handle(task.id).fetch_history()
    await Replayer(workflows=[], plugins=[harness.plugin]).replay_workflow(history)
    for keys in (None, OTHER_KEY):
        for workflow_id in (task.id, failed_task_id):
            with pytest.raises(PerdureError, match="not in PERDURE_ENCRYPTION_KEYS"):
                await Client(plain_client, settings=Settings(encryption_keys=keys)).task(workflow_id).result()


async def test_an_unencrypted_task_and_client_continue_after_encryption_is_enabled(
    start_harness, desk, tmp_path, temporal
):
    shared_settings = {"home": tmp_path, "task_queue": uuid.uuid4().hex}
    plain_harness = await start_harness(desk, call("pay", note="tea"), **shared_settings)
    task = await plain_harness.start("Pay")
    [pending] = await plain_harness.pending(task)
    await plain_harness.__aexit__()

    encrypted_harness = await start_harness(desk, MARKER, encryption_keys=KEY, **shared_settings)
    await task.respond(pending.id, "approve")
    assert (await encrypted_harness.client.task(task.id).result()).answer == MARKER
    assert "Paid for tea" in encrypted_harness.model.requests[0].last
    assert find_events_containing(MARKER, await fetch_history_events(encrypted_harness.client.temporal, task.id)) == []


@pytest.mark.parametrize("keys", [None, OTHER_KEY], ids=["no key", "another key"])
async def test_a_task_waits_for_a_worker_that_has_its_key(start_harness, desk, keys):
    keyless_harness = await start_harness(desk, encryption_keys=keys)
    queue = keyless_harness.settings.task_queue
    client = Client(keyless_harness.client.temporal, task_queue=queue, settings=Settings(encryption_keys=KEY))
    task = await client.start("desk", "Hello")

    async def has_key_error():
        return find_events_containing(
            "not in PERDURE_ENCRYPTION_KEYS", await fetch_history_events(client.temporal, task.id)
        )

    await wait_until(has_key_error)
    await keyless_harness.__aexit__()
    await start_harness(desk, "Hello to you.", encryption_keys=KEY, task_queue=queue)
    assert (await task.result()).answer == "Hello to you."


async def test_a_wrong_key_is_refused_by_workers_commands_and_clients(start_harness, desk, run_cli):
    harness = await start_harness(desk, call("pay", note="tea"), "Paid.", encryption_keys=KEY)
    task = await harness.start("Pay")
    [pending] = await harness.pending(task)
    expected_label = KeyRing(KEY).labels[0][5:-1]
    with pytest.raises(PerdureError, match=f"the key {expected_label}, which is not in"):
        await start_harness(desk, home=harness.settings.home)
    for command in (["show", task.id], ["steer", task.id, "Hurry"], ["keys", "reencrypt"], ["forget", "u"]):
        assert_refused(
            await run_cli(*command, **build_command_env(harness, ENCRYPTION_KEYS=OTHER_KEY)),
            expected_label,
            "PERDURE_ENCRYPTION_KEYS",
        )
    process = await run_cli("runs", **build_command_env(harness, ENCRYPTION_KEYS=f"{KEY},{OTHER_KEY[1:]}"))
    assert_refused(process, "Entry 2", "perdure keys new")
    assert OTHER_KEY[1:] not in process.stderr
    await task.respond(pending.id, "approve")
    assert (await task.result()).answer == "Paid."


class ZipCodec(PayloadCodec):
    async def encode(self, payloads):
        return [
            Payload(metadata={"encoding": b"zip"}, data=zlib.compress(payload.SerializeToString(), 0))
            for payload in payloads
        ]

    async def decode(self, payloads):
        return [Payload.FromString(zlib.decompress(payload.data)) for payload in payloads]


async def test_the_plugin_encrypts_around_a_users_own_codec_and_activity(temporal, tmp_path):
    @activity.defn
    async def fetch_item(what: str) -> str:
        """Fetch something."""
        return f"Fetched {what}"

    converter = replace(pydantic_data_converter, payload_codec=ZipCodec())
    temporal_client = await temporalio.client.Client.connect(temporal.address, data_converter=converter)
    queue = uuid.uuid4().hex
    settings = Settings(home=tmp_path, encryption_keys=KEY, task_queue=queue)
    with ScriptedModel(call("fetch_item", what=MARKER), "Done.") as model:
        plugin = PerdurePlugin(Agent(name="a", tools=[tool(fetch_item)]), model=model.model(), settings=settings)
        async with Worker(temporal_client, task_queue=queue, plugins=[plugin]):
            task = await Client(temporal_client, settings=settings).start("a", MARKER)
            await task.result()
            [action] = [action for action in await plugin.runtime.ledger.find_actions() if action.kind == "tool"]
    assert action.output == f"Fetched {MARKER}"
    for workflow_id in (task.id, f"perdure-activity-{action.key}"):
        assert find_events_containing(MARKER, await fetch_history_events(temporal_client, workflow_id)) == []


def build_task_record(number):
    key = f"{number:04}"
    return TaskRecord(key=key, id=key, root=key, root_id=key, agent="a", definition="d", task_queue="q", goal=MARKER)


async def test_reencrypt_encrypts_rotates_and_decrypts_content(start_harness, desk, run_cli, tmp_path):
    harness = await start_harness(desk, call("look", what="it"), MARKER, home=tmp_path / "home")
    result = await harness.run(MARKER, user="u", conversation="c")
    await harness.__aexit__()

    async def run_with_keys(*arguments, keys):
        process = await run_cli(*arguments, **build_command_env(harness, ENCRYPTION_KEYS=keys))
        assert process.exit_code == 0, process
        return process.stdout

    def is_plaintext_on_disk():
        return any(MARKER.encode() in file.read_bytes() for file in (tmp_path / "home").glob("perdure.db*"))

    assert_refused(await run_cli("keys", "reencrypt", **build_command_env(harness)), "is not set")
    first_key, second_key = [(await run_cli("keys", "new")).stdout.strip() for _ in range(2)]
    assert is_plaintext_on_disk()
    await run_with_keys("keys", "reencrypt", keys=first_key)
    assert not is_plaintext_on_disk()
    assert " missing " in await run_with_keys("keys", "status", keys=second_key)
    await run_with_keys("keys", "reencrypt", keys=f"{second_key},{first_key}")
    assert "Rewrote 0 " in await run_with_keys("keys", "reencrypt", keys=second_key)
    assert f"it is at the {MARKER}" in await run_with_keys("show", result.task_id, keys=second_key)
    await run_with_keys("keys", "reencrypt", keys=f"plain,{second_key}")
    assert f"it is at the {MARKER}" in await run_with_keys("show", result.task_id, keys=None)


async def test_reencrypting_can_be_interrupted_and_never_undoes_a_workers_write(database_url, monkeypatch):
    monkeypatch.setattr(key_rotation, "_PAGE_SIZE", 4)
    async with (
        Database.open(Settings(database_url=database_url, encryption_keys=f"{KEY},{OTHER_KEY}")) as worker,
        Database.open(Settings(database_url=database_url, encryption_keys=f"{OTHER_KEY},{KEY}")) as database,
    ):
        for number in range(10):
            await TaskStore(worker).record_start(build_task_record(number))

        def raise_cancelled(row_count):
            raise asyncio.CancelledError

        with pytest.raises(asyncio.CancelledError):
            await key_rotation.reencrypt_all(database, raise_cancelled)
        assert len(await key_rotation.count_by_key(database)) == 2
        execute = database.execute

        async def execute_after_concurrent_write(statement, params=None):
            if params and "goal" in str(statement):
                await TaskStore(worker).update_task(params[0]["row"], goal="changed")
            return await execute(statement, params)

        with monkeypatch.context() as patch:
            patch.setattr(database, "execute", execute_after_concurrent_write)
            await key_rotation.reencrypt_all(database)
        assert len(await TaskStore(database).find_tasks(tasks.c.goal.is_not(None))) == 10
        assert await key_rotation.reencrypt_all(database) == 3
        assert list(await key_rotation.count_by_key(database)) == [database.keys.active_label]
        assert sorted(task.goal for task in await TaskStore(database).find_tasks()) == ["changed"] * 3 + [MARKER] * 7


async def test_a_memory_is_not_written_in_plain_among_what_is_encrypted(start_harness, desk, run_cli):
    harness = await start_harness(desk, "Hi.", encryption_keys=KEY)
    await harness.run("Hi")
    assert_refused(
        await run_cli("memory", "add", MARKER, **build_command_env(harness, ENCRYPTION_KEYS=None)),
        "PERDURE_ENCRYPTION_KEYS",
    )
    assert MARKER not in await dump_database(harness.plugin.runtime.database)

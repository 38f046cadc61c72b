"""File validation, encryption, retention and storage in an object store."""

import os
from datetime import timedelta

import pytest

from perdure import Agent, File, PerdureError, TaskInput, tool
from perdure.client import retention, uploads
from perdure.core.encryption.keys import generate_key
from perdure.core.errors import UnavailableError
from perdure.core.payloads.contract import parse_payload
from perdure.core.settings import Settings
from perdure.core.utils.clock import get_utc_now
from perdure.store import key_rotation
from perdure.store.database import Database
from perdure.store.files import FileOwner, FileStore
from perdure.store.schema import files
from perdure.testing import call
from tests.support.files import build_image, build_inline_file, draw_chart, run_seaweedfs

MARKER_FILE = File("marker-name.txt", data="marker-content")
OWNER = FileOwner("acme", "ann")


@pytest.mark.parametrize(
    ("file_argument", "expected_message"),
    [
        ([{"name": "a.txt"}], 'either an "id", or a "name" and its "data"'),
        ([{"url": "https://example.com/a.pdf"}], "url"),
        ([{"name": "a.png", "data": "data:image/png;base64,AAAA"}], "not base64"),
        ([build_inline_file("a", b"x" * 600_000)] * 2, "over 1 MB"),
        ([{"id": "a"}] * 101, "more than 100"),
    ],
)
def test_an_invalid_file_in_a_task_input_is_rejected(file_argument, expected_message):
    with pytest.raises(PerdureError, match=expected_message):
        parse_payload(TaskInput, {"goal": "Go.", "files": file_argument}, "task")


def test_an_invalid_path_is_rejected_without_being_read(tmp_path):
    large_path = tmp_path / "large"
    large_path.touch()
    os.truncate(large_path, 10**11)
    pipe_path = tmp_path / "pipe"
    os.mkfifo(pipe_path)
    expected_messages = {
        large_path: "over 64 MB",
        pipe_path: "not an ordinary",
        tmp_path / "gone": "No such",
        "https://x.test/a": "no URL",
    }
    for file_argument, expected_message in expected_messages.items():
        with pytest.raises(PerdureError, match=expected_message):
            uploads.validate_files([file_argument])


def test_a_single_path_instead_of_a_list_is_rejected():
    with pytest.raises(PerdureError, match="takes a list"):
        uploads.validate_files("invoice.pdf")


async def test_files_are_encrypted_and_reencrypted_by_key_rotation(database_url):
    old_key = generate_key()
    new_key = generate_key()
    async with Database.open(Settings(database_url=database_url, encryption_keys=old_key)) as database:
        file_info = await FileStore(database).add_file(MARKER_FILE, OWNER, "seed")
        assert await FileStore(database).add_file(MARKER_FILE, OWNER, "seed") == file_info
        [row] = await database.execute(
            files.select().with_only_columns(files.c.data, key_rotation._select_raw_text(files.c.name))
        )
        assert "marker" not in str(row)
    async with Database.open(Settings(database_url=database_url, encryption_keys=f"{new_key},{old_key}")) as database:
        assert await key_rotation.reencrypt_all(database) == 2
    async with Database.open(Settings(database_url=database_url, encryption_keys=new_key)) as database:
        assert await FileStore(database).get_file(file_info.id, OWNER) == MARKER_FILE
        assert await key_rotation.count_by_key(database) == {database.keys.active_label: 2}


async def test_retention_deletes_a_file_with_the_last_task_that_references_it(start_harness):
    harness = await start_harness(
        Agent("a", tools=[draw_chart], asks=True), call("draw"), "Drawn.", call("ask_person", question="Well?")
    )
    client = harness.client
    database = harness.plugin.runtime.database
    shared_file = await client.upload(MARKER_FILE)
    unused_file = await client.upload(MARKER_FILE)
    [chart] = (await harness.run("Draw.", files=[shared_file])).files
    await harness.pending(await harness.start("Wait.", files=[shared_file]))
    assert (await retention.prune_tasks(client.temporal, database, 0)).files == 2
    assert await client.file(shared_file.id) == MARKER_FILE
    for deleted_file in (chart, unused_file):
        with pytest.raises(PerdureError, match="not found"):
            await client.file(deleted_file.id)


async def test_files_are_stored_reencrypted_and_deleted_in_seaweedfs(start_harness, monkeypatch, tmp_path):
    async def create_receipt() -> File:
        return MARKER_FILE

    with run_seaweedfs(monkeypatch) as bucket:

        def list_object_contents():
            return [bytes(bucket.get(entry["path"]).bytes()) for entry in bucket.list("perdure").collect()]

        agent = Agent("a", tools=[draw_chart, tool(create_receipt, name="book", effect="transactional")])
        harness = await start_harness(agent, [call("draw"), call("book")], "Done.", files_url="s3://files/perdure")
        large_file = File("large.bin", data=b"\xff" * 50_000_000)
        owner_arguments = vars(OWNER)
        uploaded_file = await harness.client.upload(large_file, **owner_arguments)
        result = await harness.run("Go.", files=[uploaded_file], **owner_arguments)
        assert set(list_object_contents()) == {large_file.data, build_image(), MARKER_FILE.data}
        assert len(result.files) == 2
        assert await harness.plugin.runtime.database.execute(files.select().where(files.c.data.is_not(None))) == []
        assert await harness.client.file(uploaded_file.id, **owner_arguments) == large_file

        async with Database.open(harness.settings.model_copy(update={"files_url": None})) as database:
            with pytest.raises(UnavailableError, match="Set PERDURE_FILES_URL"):
                await FileStore(database).delete_owned(OWNER)
        assert (await harness.client.forget("ann", tenant="acme")).files == 3
        assert list_object_contents() == []

        await harness.client.upload(MARKER_FILE)
        encrypted_settings = Settings(
            home=harness.settings.home, files_url="s3://files/perdure", encryption_keys=generate_key()
        )
        async with Database.open(encrypted_settings) as database:
            await key_rotation.reencrypt_all(database)
            assert [b"marker" in content for content in list_object_contents()] == [False]
            assert await FileStore(database).delete_unused(get_utc_now() + timedelta(days=1)) == 1
            assert list_object_contents() == []


async def test_a_worker_does_not_start_with_an_unwritable_object_store(start_harness, tmp_path):
    (tmp_path / "file").touch()
    for url, expected_message in {
        f"file://{tmp_path}/file/below": "The file store .* failed",
        "bucket": "must be like s3://",
    }.items():
        with pytest.raises(PerdureError, match=expected_message):
            await start_harness(Agent("a"), files_url=url)

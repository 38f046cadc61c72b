"""`perdure memory` and `perdure knowledge`."""

import json
from datetime import timedelta

import pytest

from perdure import cli
from perdure.core.utils.clock import get_utc_now
from tests.support.commands import assert_refused
from tests.support.processes import CommandResult


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("perdure.logs.configure", lambda level: None)

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            cli.main(list(arguments))
        return CommandResult(exit_info.value.code or 0, *capsys.readouterr())

    return run_command


def test_a_users_memories_are_managed_from_the_command_line(run_cli):
    def run_memory_command(*arguments):
        command_result = run_cli("memory", *arguments, "--user", "u17", "--tenant", "acme")
        assert command_result.exit_code == 0, command_result
        return command_result.stdout

    old_fact_id = run_memory_command("add", "Lives in Lyon", "--at", "2023-05-01").strip()
    run_memory_command("add", "Lives in Oslo", "--supersedes", old_fact_id, "--core")
    memory_id = run_memory_command("add", "Likes [red]tea\x1b[2J", "--tag", "food", "--importance", "8").strip()
    assert "Likes [red]tea\\x1b[2J" in run_memory_command("list", "--tag", "food", "--since", "1h")
    assert "Oslo" not in run_memory_command("list", "--min-importance", "6")
    assert "Lyon" not in run_memory_command("list")
    assert "superseded" in run_memory_command("list", "--superseded")
    assert json.loads(run_memory_command("search", "Which city?", "--json"))[0]["text"] == "Lives in Oslo"
    assert "Likes coffee" in run_memory_command("correct", memory_id, "Likes coffee")
    assert_refused(run_cli("memory", "delete", memory_id, "--user", "u17"), "No memory", "--tenant")
    assert run_cli("memory", "reindex").stdout == "Reindexed 2 memories and passages.\n"
    assert run_memory_command("delete", memory_id) == "Deleted 1.\n"
    assert [item["text"] for item in json.loads(run_memory_command("export"))] == ["Lives in Lyon", "Lives in Oslo"]
    assert run_cli("memory", "users").stdout.split()[3:] == ["acme", "u17", "2"]


def test_an_archived_memory_is_listed_and_restored(run_cli, monkeypatch):
    memory_id = run_cli("memory", "add", "Likes tea").stdout.strip()
    monkeypatch.setattr("perdure.store.memories.get_utc_now", lambda: get_utc_now() + timedelta(days=400))
    run_cli("memory", "add", "Likes coffee")
    assert "Likes tea" not in run_cli("memory", "search", "tea").stdout
    [row] = run_cli("memory", "list", "--archived").stdout.splitlines()[1:]
    assert "Likes tea" in row
    assert "archived" in row
    assert "archived" not in run_cli("memory", "restore", memory_id).stdout
    assert "Likes tea" in run_cli("memory", "search", "tea").stdout


def test_knowledge_add_reports_omissions_and_requires_replace_for_a_name_conflict(run_cli, tmp_path):
    for directory in ("a/help", "b/help"):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "faq.html").write_text(f"<p>From {directory}<p hidden>Draft")
    assert "Left out of help/faq.html: hidden text." in run_cli("knowledge", "add", "a/help").stderr
    assert_refused(run_cli("knowledge", "add", "b/help"), "--replace")
    assert run_cli("knowledge", "add", "b/help", "--replace").exit_code == 0
    assert run_cli("knowledge", "search", "from").stdout == "[1] help/faq.html\nFrom b/help\n\n"


def test_documents_are_loaded_searched_and_removed_from_the_command_line(run_cli, tmp_path):
    (tmp_path / "help").mkdir()
    (tmp_path / "help/faq.md").write_bytes("# Café\r\nOpen at nine.".encode("cp1252"))
    (tmp_path / "help/bad.pdf").write_text("junk")
    wrong_encoding_result = run_cli("knowledge", "add", "help", "--collection", "shop", "--encoding", "ascii")
    assert "Skipped help/faq.md: it is not valid ascii" in wrong_encoding_result.stderr
    first_result = run_cli("knowledge", "add", "help", "--collection", "shop", "--encoding", "cp1252")
    assert first_result.exit_code == 0
    assert first_result.stdout == "Files: 1 added, 0 updated, 0 unchanged, 0 removed, 1 skipped.\n"
    assert all(item in first_result.stderr for item in ("50% help/faq.md", "Skipped help/bad.pdf"))
    assert (
        "1 unchanged" in run_cli("knowledge", "add", "./help/", "--collection", "shop", "--encoding", "cp1252").stdout
    )
    assert run_cli("knowledge", "add", "help/bad.pdf").exit_code == 1
    assert run_cli("knowledge", "search", "cafe").stdout == "[1] help/faq.md, Café\nOpen at nine.\n\n"
    assert json.loads(run_cli("knowledge", "list", "--json").stdout)[0]["passages"] == 1
    assert_refused(run_cli("knowledge", "search", "cafe", "--collection", "shp"), "'shp'", "shop")
    assert run_cli("knowledge", "remove", "--all", "--collection", "shop").stdout == "Files: 1 removed.\n"
    assert run_cli("knowledge", "list").stdout == "No documents.\n"


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["memory", "list"], "no database"),
        (["memory", "add", "x", "--importance", "11"], "importance"),
        (["memory", "add", "x", "--at", "soon"], "'soon' is not a time"),
        (["memory", "correct", "abc"], "nothing to change"),
        (["knowledge", "add", "missing"], "no file or directory"),
        (["knowledge", "add", ".", "--encoding", "rot13"], "not an encoding"),
        (["knowledge", "remove"], "--all"),
    ],
)
def test_invalid_input_prints_a_one_line_error(run_cli, arguments, expected_text):
    assert_refused(run_cli(*arguments), expected_text)

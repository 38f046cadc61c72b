import json
import re
import uuid

import pytest

from perdure.testing import call
from tests.support.commands import assert_refused


def write_app(project, arguments="euros: int", options="", name="refund", agent="shop"):
    source = f"""
        from perdure import Agent, tool
        @tool(approval=True, undo=lambda result: None, {options})
        def {name}({arguments}): ...
        agent = Agent("{agent}", tools=[{name}])
    """
    return project.write_file(source, f"app_{uuid.uuid4().hex}.py")


async def test_without_a_deployment_descriptions_are_checked_and_no_database_is_created(project, run_cli):
    project.env["PERDURE_DATABASE_URL"] = project.sqlite_url
    command_result = await run_cli("check", write_app(project))
    strict_result = await run_cli("check", write_app(project), "--strict")
    assert command_result.exit_code == 0
    assert strict_result.exit_code == 1
    assert not (project.directory / ".perdure").exists()
    assert "Nothing to compare with" in command_result.stdout
    assert "shop.refund: nothing explains euros" in command_result.stdout
    assert "Nothing was compared" in command_result.stdout
    assert "passed" not in command_result.stdout
    assert_refused(await run_cli("check", "missing.py"), "There is no app")


async def test_it_lists_the_tasks_in_flight_that_would_break(project, run_cli, start_harness, database_url):
    project.env["PERDURE_DATABASE_URL"] = database_url
    replies = call("refund", euros=5), call("refund", euros=500)
    harness = await start_harness(
        project.directory / write_app(project), *replies, database_url=database_url, task_queue=project.task_queue
    )
    task = await harness.start("Refund.", id=f"ticket-{uuid.uuid4().hex}")
    await task.respond((await harness.pending(task))[0].id, "approve")
    await harness.pending(task)

    async def get_breakage_reasons(*arguments, **options):
        command_result = await run_cli("check", write_app(project, *arguments, **options), "--json")
        report = json.loads(command_result.stdout)
        assert command_result.exit_code == len(report["broken"])
        assert report["ok"] == (not report["broken"])
        assert report["in_flight"] == 1
        return "\n".join(reason for broken_task in report["broken"] for reason in broken_task["reasons"])

    adapter_options = 'version="2", formerly=["refund"], adapt=lambda given: {"cents": given["euros"] * 100}'
    assert await get_breakage_reasons() == await get_breakage_reasons("euros: float, note: str = ''") == ""
    assert await get_breakage_reasons("cents: int", adapter_options, "pay_back") == ""
    assert "raise its version" in await get_breakage_reasons("cents: int", adapter_options.replace('"2"', '"1.0.0"'))
    assert "adapt failed" in await get_breakage_reasons("cents: int", adapter_options.replace('"euros"', '"euro"'))
    assert "refund, which was removed" in await get_breakage_reasons(name="pay_back")
    assert "agent shop was removed" in await get_breakage_reasons(agent="store")
    assert "needs the permission admin" in await get_breakage_reasons(options="permission='admin'")

    command_result = await run_cli("check", breaking_app := write_app(project, "cents: int", "version='2'"))
    for expected_text in (
        "major  shop.refund: cents is new and required; euros was removed",
        f"would break: 1 of 1\n  {task.id} (shop)",
        "its call refund(euros=5) could not be undone",
        "its pending call refund(euros=500) would be refused: euros: unknown argument",
    ):
        assert expected_text in command_result.stdout
    await project.temporal.get_workflow_handle(task.id).terminate()
    unversioned_result = await run_cli("check", write_app(project, "cents: int"))
    assert command_result.exit_code == 1
    assert (await run_cli("check", breaking_app)).exit_code == 0
    assert unversioned_result.exit_code == 1
    assert "its version is still 1.0.0, but the change is major; make it 2.0.0" in unversioned_result.stdout


async def test_the_tools_of_memory_and_knowledge_count_as_removed_only_when_they_are(
    project, run_cli, start_harness, provider
):
    def write_agent_app(options):
        source = f"from perdure import Agent\nagent = Agent('shop', asks=True, reflection=True, {options})"
        return project.write_file(source, f"app_{uuid.uuid4().hex}.py")

    project.env["PERDURE_DATABASE_URL"] = project.sqlite_url
    unchanged_app = write_agent_app("memory=True, knowledge=True")
    settings = {"database_url": project.sqlite_url, "task_queue": project.task_queue, "embedder": "openai:size-8"}
    harness = await start_harness(project.directory / unchanged_app, call("ask_person", question="Which?"), **settings)
    await harness.pending(await harness.start("Help.", user="ann"))
    command_result = await run_cli("check", unchanged_app)
    assert command_result.exit_code == 0, command_result.stdout
    assert "would break: 0 of 1" in command_result.stdout, command_result.stdout
    command_result = await run_cli("check", write_agent_app("knowledge=True"))
    assert command_result.exit_code == 1
    assert re.findall(r"may call (\w+), which was removed", command_result.stdout) == ["recall", "take_note"]


@pytest.mark.parametrize(
    ("once_per", "expected_details"),
    [
        (["order", "euros"], []),
        (["order"], ["once_per was order, euros and is order"]),
        (None, ["once_per was order, euros and is none"]),
        (["euros", "order"], ["the fields of once_per were reordered, which frees no key"]),
    ],
    ids=["unchanged", "field removed", "option removed", "fields reordered"],
)
async def test_a_change_of_once_per_fields_is_reported(project, run_cli, start_harness, once_per, expected_details):
    arguments = "order: str, euros: int"
    project.env["PERDURE_DATABASE_URL"] = project.sqlite_url
    deployed_app = project.directory / write_app(project, arguments, "once_per=['order', 'euros']")
    harness = await start_harness(deployed_app, "Hi.", database_url=project.sqlite_url, task_queue=project.task_queue)
    await harness.run("Hello.")

    new_app = write_app(project, arguments, f"once_per={once_per}" if once_per else "")
    report = json.loads((await run_cli("check", new_app, "--json")).stdout)

    assert report["deployed_at"] is not None
    assert [detail for change in report["changes"] for detail in change["details"]] == expected_details

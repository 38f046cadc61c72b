"""The name under which the approval prompt of `perdure run` and `perdure chat` responds."""

import json
import os

import pytest

from perdure.testing import call
from tests.support.processes import wait_until

END_OF_INPUT = b"\x04"


@pytest.mark.parametrize("command", ["run", "chat"])
@pytest.mark.parametrize(
    ("task_user", "expected_approver"),
    [("bob", "ana"), ("ana", "ana (operator)")],
    ids=["another user", "user equals login name"],
)
async def test_the_prompt_approves_as_the_operator(project, shop, run_cli, command, task_user, expected_approver):
    project.script_model(call("refund", amount=140), "Refunded.")
    arguments = ["run", "Refund me"] if command == "run" else ["chat"]
    master_fd, slave_fd = os.openpty()
    with open(master_fd, "wb", buffering=0) as terminal_input, open(slave_fd) as stdin:
        process = project.spawn_command(*arguments, "--app", shop, "--user", task_user, stdin=stdin, LOGNAME="ana")
        if command == "chat":
            terminal_input.write(b"Refund me\n")
        await wait_until(lambda: "approve or reject" in process.stdout.read_text() + process.stderr.read_text())
        terminal_input.write(b"approve\n")
        await wait_until(lambda: "Refunded." in process.stdout.read_text())
        terminal_input.write(END_OF_INPUT)
        assert (await project.wait_for_exit(process)).exit_code == 0

    [refund_call] = json.loads((await run_cli("audit", "--json")).stdout)
    assert refund_call["user"] == task_user
    assert refund_call["approved_by"] == [expected_approver]
    assert project.read_lines("effects") == ["refunded 140"]

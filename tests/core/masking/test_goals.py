"""The secrets of a goal are masked wherever Perdure writes the goal."""

import json

from perdure import Agent, Budget, Masking, tool
from perdure.core.masking.masker import PLACEHOLDER_PATTERN
from perdure.testing import call
from tests.support.api_server import create_token
from tests.support.at_rest import fetch_history_events, find_events_containing

SECRETS = ["4111 1111 1111 1111", "Hunter2x9", "PT-123456"]
GOAL = "Card {}, password is {} for {}".format(*SECRETS)
MASKED_GOAL = "Card [card number], password is [password] for [patient id]"
MASKING = Masking({"patient id": r"PT-\d{6}"})


def find_secrets(text):
    return [secret for secret in SECRETS if secret in text]


async def test_pages_and_lists_show_the_masked_goal(start_api_server):
    payment_tool = tool(lambda: "Paid.", name="pay", approval=True)
    api_server = await start_api_server(
        Agent("a", tools=[payment_tool], masking=MASKING, public=True), call("pay"), "Done."
    )
    task = api_server.harness.client.task(await api_server.start_task(GOAL, conversation="c"))
    [pending] = await api_server.harness.pending(task)
    await task.respond(pending.id, "approve", by="olga")
    await task.result()

    operator_headers = await api_server.sign_in(create_token("olga", "operator"))
    paths = ["/runs", f"/runs/{task.id}", f"/inbox/{task.id}/{pending.id}"]
    responses = [await api_server.http.get(path, headers=operator_headers) for path in paths]
    responses.append(await api_server.http.get("/chat/c", headers=await api_server.sign_in(create_token())))
    responses += [
        await api_server.get(f"/v1/{path}")
        for path in ("tasks", f"tasks/{task.id}", "conversations", "conversations/c")
    ]
    for response in responses:
        assert MASKED_GOAL in response.text, response.url
        assert find_secrets(response.text) == [], response.url
    assert [summary.goal for summary in (await api_server.harness.client.tasks()).items] == [MASKED_GOAL]


async def test_only_the_first_event_of_a_long_tasks_history_has_the_secrets(start_harness):
    lookup_tool = tool(lambda page: "Nothing.", name="look", effect="read")
    agent = Agent("a", tools=[lookup_tool], masking=MASKING, budget=Budget(steps=12), escalate_on=["exhausted"])
    replies = [call("look", page=page) for page in range(11)]
    harness = await start_harness(agent, *replies, "I gave up.", history_events=30)
    task = await harness.start(GOAL)
    result = await task.result()
    last_run = await fetch_history_events(harness.client.temporal, task.id)
    assert last_run[0].workflow_execution_started_event_attributes.continued_execution_run_id
    assert result.handoff["goal"] == MASKED_GOAL
    assert [secret for secret in SECRETS if find_events_containing(secret, last_run)] == []


async def test_a_saved_case_is_masked_and_still_passes(project, run_cli, run_evaluation):
    project.write_file(
        '''
        from perdure import Agent, Masking, tool

        @tool(secrets=True)
        def log_in(words: str) -> str:
            """Log in."""
            return f"Accepted {words}"

        shop = Agent("shop", tools=[log_in], masking=Masking({"patient id": r"PT-\\d{6}"}))
        ''',
        "shop.py",
    )

    def respond(request):
        if "meet the standard" in request.text:
            return {"reason": "The same.", "meets": True}
        if request.results:
            return request.results[-1]
        placeholders = [match[0] for match in PLACEHOLDER_PATTERN.finditer(request.last)]
        return call("log_in", words=placeholders[1] if placeholders else "[password]")

    project.script_model(respond)
    task_id = json.loads((await run_cli("run", GOAL, "--app", "shop.py", "--json")).stdout)["task_id"]
    await run_cli("eval", "--run", task_id, "--app", "shop.py", "--save-cases", "saved.jsonl")
    saved_case = (project.directory / "saved.jsonl").read_text()
    assert json.loads(saved_case)["goal"] == MASKED_GOAL
    assert find_secrets(saved_case) == []
    process, _ = await run_evaluation(None, "saved.jsonl", "--app", "shop.py")
    assert process.exit_code == 0, process.stdout

"""The order, scope and loading of middleware around tool calls, and changes that it makes to arguments."""

import asyncio

import pytest

from perdure import Agent, Approval, Deferred, Denied, PerdureError, ToolError, tool
from perdure.app.loading.loader import load_app
from perdure.testing import call
from tests.support import strategies
from tests.support.histories import reset_workflow_to_start
from tests.support.processes import wait_until
from tests.support.teams import TeamScript, make_agent
from tests.tools.support import call_once, call_once_per_turn, create_middleware

PAYMENT_SCRIPT = call_once("pay", amount="500")


@pytest.fixture
def effects():
    return []


@pytest.fixture
def payment_tool(effects):
    @tool(name="pay", undo=lambda result: effects.append(("undo", result)))
    async def send_payment(amount: int) -> dict:
        effects.append(amount)
        return {"paid": amount, "iban": "secret-account"}

    return send_payment


async def test_app_and_team_middleware_wrap_a_members_call_and_undo_but_not_a_reset(
    start_harness, payment_tool, effects
):
    hook_calls = []

    def create_logging_middleware(name):
        def log_call(ctx, call):
            hook_calls.append((name, ctx.agent, call.arguments, call.undo))

        def remove_iban(ctx, call, result):
            hook_calls.append(f"after {name}")
            if not call.undo:
                result.pop("iban", None)

        return create_middleware(before_tool=log_call, after_tool=remove_iban)

    clerk = make_agent("clerk", tools=[payment_tool])
    team = Agent("top", strategy="pipeline", members=[clerk], middleware=[create_logging_middleware("team")])
    harness = await start_harness(team, TeamScript(clerk=PAYMENT_SCRIPT), middleware=[create_logging_middleware("app")])
    task = await harness.start("Pay.")
    events = [event async for event in task.events()]
    assert events[-1].text == '{"paid": 500}'
    assert "secret-account" not in str((events, harness.model.requests))
    assert [event.status for event in events if event.kind == "tool"][-1] == "succeeded"

    await reset_workflow_to_start(harness.client.temporal, task.id)
    await task.result()
    await task.undo()
    assert hook_calls == [
        ("app", "clerk", {"amount": 500}, False),
        ("team", "clerk", {"amount": 500}, False),
        "after team",
        "after app",
        ("app", "clerk", {"amount": 500}, True),
        ("team", "clerk", {"amount": 500}, True),
        "after team",
        "after app",
    ]
    assert effects == [500, ("undo", {"paid": 500, "iban": "secret-account"})]


async def deny_call(ctx, call):
    raise Denied("Not on Fridays.")


async def block_forever(ctx, call):
    await asyncio.Event().wait()


@pytest.mark.usefixtures("disable_hook_retries")
@pytest.mark.parametrize(
    ("before_tool", "expected_message"),
    [
        (deny_call, "Not on Fridays."),
        (lambda ctx, call: 1 / 0, "ZeroDivision"),
        (block_forever, "no result within"),
        (lambda ctx, call: "no", "returned a str"),
    ],
)
async def test_a_denial_an_error_or_a_timeout_fails_a_plans_call_before_its_approval(
    start_harness, payment_tool, effects, before_tool, expected_message
):
    plan = strategies.make_plan(strategies.make_tool_step("a", "pay", amount=5))
    middleware = create_middleware(before_tool=before_tool)
    planner = Agent("a", strategy="plan", tools=[tool(payment_tool, approval=True)], middleware=middleware)
    timeout_seconds = 0.5 if before_tool is block_forever else 60
    harness = await start_harness(planner, strategies.make_script(plan=plan), hook_timeout_seconds=timeout_seconds)
    [row] = await harness.actions(await harness.run("Pay."), "tool")
    assert row.status == "failed"
    assert expected_message in row.text
    assert effects == []


async def test_middleware_changes_arguments_and_adds_its_approval_to_the_tools(start_harness, payment_tool, effects):
    requested_amounts = []

    def cap_amount(ctx, call):
        requested_amounts.append(call.arguments["amount"])
        call.arguments["amount"] = min(call.arguments["amount"], 100)
        return Approval(role="user")

    agent = Agent("a", tools=[tool(payment_tool, approval=Approval("finance"))])
    harness = await start_harness(agent, PAYMENT_SCRIPT, middleware=create_middleware(before_tool=cap_amount))
    task = await harness.start("Pay.", user="ann")
    for role, approver in (("user", "ann"), ("finance", "kim")):
        [pending] = await harness.pending(task)
        assert (pending.role, pending.arguments) == (role, {"amount": 100})
        await task.respond(pending.id, "approve", by=approver, roles=[role])
    assert "A rule changed the arguments" in (await task.result()).answer
    assert requested_amounts == [500] * 3
    assert effects == [100]


async def test_an_agent_call_and_a_question_wait_for_the_middlewares_approval(start_harness):
    middleware = create_middleware(before_tool=lambda ctx, call: True)
    lead = make_agent("lead", tools=[make_agent("helper")], asks=True, middleware=[middleware])
    calls = [call("helper", request="Help."), call("ask_person", question="Why?")]
    script = TeamScript(lead=[*calls, lambda request: str(request.results)])
    harness = await start_harness(lead, script)
    task = await harness.start("Go.")
    for tool_name, decision in (("helper", "approve"), ("ask_person", "approve"), (None, "answer")):
        [pending] = await harness.pending(task)
        assert pending.tool == tool_name
        assert bool(script.requests["helper"]) == (tool_name != "helper")
        await task.respond(pending.id, decision, "Because.", by="kim")
    assert (await task.result()).answer == "['helper is done', 'Because.']"


APP_SOURCE = """
from perdure import Agent, Middleware

class Rules(Middleware):
    def before_tool(self, ctx, call): ...

a = Agent("a")
"""


def write_app(directory, declaration):
    path = directory / f"rules_{abs(hash(declaration))}.py"  # Each app needs a unique module name.
    path.write_text(APP_SOURCE + declaration)
    return path


@pytest.mark.parametrize(
    ("declaration", "expected_count"),
    [
        ("middleware = [Rules()]", 1),
        ("middleware = Rules()", 1),
        ("middleware = ['django.middleware.security.SecurityMiddleware']", 0),
    ],
)
def test_an_apps_middleware_variable_is_loaded_unless_it_is_another_frameworks(tmp_path, declaration, expected_count):
    assert len(load_app(write_app(tmp_path, declaration)).middleware) == expected_count


@pytest.mark.parametrize(
    ("declaration", "expected_message"),
    [
        ("middleware = [Rules]", "call it"),
        ("middlewares = [Rules()]", "nothing uses"),
        ("middleware = [type('Own', (), {'before_tool': print})()]", "subclass of"),
        ("class Typo(Middleware):\n    def before_tools(self): ...", "never be called"),
    ],
)
def test_middleware_that_would_not_run_is_rejected_when_the_app_loads(tmp_path, declaration, expected_message):
    with pytest.raises(PerdureError, match=expected_message):
        load_app(write_app(tmp_path, declaration))


def test_a_yaml_app_has_middleware_approvals_polls_sleep_and_a_model_hook(tmp_path):
    functions = "def send_payment(amount: int): ...\ndef get_value(ctx): ...\ndef poll_payment(reference): ..."
    (tmp_path / "own_rules.py").write_text(APP_SOURCE + functions)
    (tmp_path / "app.yaml").write_text("""
middleware: [own_rules:Rules]
agents:
  - name: clerk
    middleware: [own_rules:Rules]
    model: {name: "openai:gpt-5", api_key: "own_rules:get_value"}
    tools:
      - perdure:sleep
      - tool: own_rules:send_payment
        approval: {role: finance, count: 2}
        poll: own_rules:poll_payment
        every: 600
      - {mcp: "http://127.0.0.1:1/mcp", headers: "own_rules:get_value"}
  - {name: other, model: {import: "own_rules:get_value"}}
""")
    app = load_app(tmp_path / "app.yaml")
    clerk = app.agents["clerk"]
    sleep_tool, payment_tool = clerk.function_tools
    assert len(app.middleware) == len(clerk.middleware) == 1
    assert sleep_tool.name == "sleep"
    assert (payment_tool.options.every, payment_tool.options.approval) == (600, Approval("finance", 2))
    assert clerk.model.api_key is app.agents["other"].model


def add_fee(ctx, call):
    call.arguments["amount"] += 2


async def test_an_undo_keeps_the_arguments_that_its_call_ran_with(start_harness):
    amounts = []
    logged_arguments = []

    @tool(undo=lambda result, amount: amounts.append(-amount))
    async def send_payment(amount: int) -> None:
        amounts.append(amount)

    middleware = [
        create_middleware(before_tool=add_fee),
        create_middleware(before_tool=lambda ctx, call: logged_arguments.append(call.arguments)),
    ]
    agent = Agent("a", tools=[send_payment])
    harness = await start_harness(agent, call("send_payment", amount=100), "Paid.", middleware=middleware)
    report = await harness.client.task((await harness.run("Pay.")).task_id).undo()
    assert amounts == [102, -102]
    assert logged_arguments == [{"amount": 102}] * 2
    assert report.failed == []


async def test_the_apps_middleware_checks_arguments_that_later_middleware_changes(start_harness, payment_tool, effects):
    def check_limit(ctx, call):
        if call.arguments["amount"] > 500:
            raise Denied("Too much.")

    agent = Agent("a", tools=[payment_tool], middleware=[create_middleware(before_tool=add_fee)])
    harness = await start_harness(agent, PAYMENT_SCRIPT, middleware=[create_middleware(before_tool=check_limit)])
    assert "Too much." in (await harness.run("Pay.")).answer
    assert effects == []


async def wait_for_listed_request(harness, **arguments):
    async def find_requests():
        return [item for item in (await harness.client.pending()).items if arguments.items() <= item.arguments.items()]

    [item] = await wait_until(find_requests)
    return item


async def test_a_change_is_applied_once_across_a_hook_error_an_edit_and_a_retry(start_harness, monkeypatch):
    monkeypatch.setattr("perdure.core.hooks.calling._RETRY_DELAYS_SECONDS", (0,))
    attempts = []
    hook_errors = [ConnectionError()]

    @tool(approval=True)
    async def send_payment(amount: int, to: str = "acme", currency: str = "EUR") -> str:
        attempts.append((amount, to, currency))
        raise ToolError("Declined.")

    def add_fee_and_fail_once(ctx, call):
        add_fee(ctx, call)
        if hook_errors:
            raise hook_errors.pop()

    agent = Agent("a", tools=[send_payment], middleware=[create_middleware(before_tool=add_fee_and_fail_once)])
    harness = await start_harness(agent, *[call("send_payment", amount=500, currency="USD"), "Done."] * 2)
    task = await harness.start("Pay.")
    await task.respond((await harness.pending(task))[0].id, "approve", arguments={"to": "zeta"})
    await task.result()
    retry = asyncio.create_task(task.retry((await harness.actions(task, "tool"))[0].key[:12]))
    pending = await wait_for_listed_request(harness)
    await harness.client.task(pending.respond_to).respond(pending.id, "approve")
    await retry
    assert attempts == [(502, "zeta", "USD")] * 2

    # This editor has not seen the fee on the new amount, so the approval is requested again.
    task = await harness.start("Pay.")
    await task.respond((await harness.pending(task))[0].id, "approve", arguments={"amount": 100})
    await wait_for_listed_request(harness, amount=102)
    assert len(attempts) == 2


async def test_a_later_turn_cannot_repeat_a_write_that_middleware_has_changed(start_harness):
    @tool
    async def send_payment(amount: int) -> Deferred:
        return Deferred(amount)

    agent = Agent("a", tools=[send_payment], middleware=[create_middleware(before_tool=add_fee)])
    harness = await start_harness(agent, call_once_per_turn("send_payment", amount=500))
    await harness.pending(await harness.start("Pay.", conversation="c"))
    assert "repeated" in (await harness.run("Pay again.", conversation="c")).answer

"""Middleware around model calls."""

import pytest

from perdure import Agent, Budget, Denied, Model, ModelMessage, TaskFailed, tool
from perdure.testing import Raw, call
from tests.support import strategies
from tests.support.histories import reset_workflow_to_start
from tests.tools.support import create_middleware


def deny_request(ctx, value):
    raise Denied("Off topic.")


async def test_the_model_gets_the_changed_request_and_a_retry_does_not_decide_again(start_harness):
    observed_requests = []

    def redact_request(ctx, request):
        observed_requests.append((request.purpose, request.tools))
        for message in request.messages:
            message.text = message.text.replace("Falcon", "[project]")
        request.messages += [ModelMessage("system", "Be formal."), ModelMessage("user", "In French.")]

    lookup_tool = tool(lambda: "Falcon is late.", name="look", effect="read")
    outage = Raw({"error": {"message": "busy"}}, 503, {"retry-after": "0.01"})
    middleware = create_middleware(
        before_model=redact_request, after_model=lambda ctx, reply: reply.text.replace("bad", "***")
    )
    harness = await start_harness(
        Agent("a", tools=[lookup_tool], middleware=[middleware]), outage, call("look"), "It is bad.", stream=True
    )
    task = await harness.start("How is Falcon?")
    assert "".join([event.text async for event in task.events() if event.kind == "text"]) == "It is ***."
    assert observed_requests == [(None, ("look",))] * 2
    assert [message["content"] for message in harness.model.requests[-1].messages] == [
        *("Be formal.", "How is [project]?", None, "[project] is late.", "In French.")
    ]


@pytest.mark.parametrize(("method", "expected_calls"), [("before_model", 0), ("after_model", 1)])
@pytest.mark.parametrize(
    ("hook", "expected_message"), [(deny_request, "Off topic."), (lambda ctx, value: 1 / 0, "ZeroDivision")]
)
async def test_a_denial_or_a_crash_fails_the_task_with_no_fallback(
    start_harness, start_model_server, monkeypatch, method, expected_calls, hook, expected_message
):
    monkeypatch.setattr("perdure.core.hooks.calling._RETRY_DELAYS_SECONDS", ())
    server = start_model_server(lambda request: "A secret.")
    declared_model = Model("openai-chat:a", base_url=server.url, fallback=server.model())
    harness = await start_harness(
        Agent("a", model=declared_model, middleware=[create_middleware(**{method: hook})]), model=None
    )
    task = await harness.start("Tell me.")
    with pytest.raises(TaskFailed, match=expected_message):
        await task.result()
    assert "A secret." not in str([event async for event in task.events()])
    assert ((await harness.client.usage()).tokens > 0) == bool(expected_calls)
    if hook is deny_request:
        await reset_workflow_to_start(harness.client.temporal, task.id)
        with pytest.raises(TaskFailed, match=expected_message):
            await task.result()
    assert len(server.requests) == expected_calls


async def test_a_plan_and_a_fork_are_covered_and_what_middleware_adds_is_within_the_budget(start_harness):
    purposes = []

    def append_system_message(ctx, request):
        purposes.append(request.purpose)
        request.messages.append(ModelMessage("system", "Mind the rules. " * ctx.context.get("rules", 1)))

    replies = strategies.make_script(plan=strategies.make_plan(strategies.make_step("a")))
    harness = await start_harness(
        Agent("a", strategy="plan"), replies, middleware=[create_middleware(before_model=append_system_message)]
    )
    result = await harness.run("Go.")
    last_action = (await harness.actions(result, "model"))[-1]
    await (await harness.client.task(result.task_id).fork(last_action.key[:10])).result()
    assert purposes == ["plan", None, None, None]
    result = await harness.run("Go.", context={"rules": 5000}, budget=Budget(tokens=10_000))
    assert result.status == "exhausted"
    assert result.usage.steps == 0

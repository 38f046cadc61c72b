import asyncio
from decimal import Decimal
from pathlib import Path

import pytest

from perdure import ToolContext, ToolError
from perdure.app.loading.loader import load_app
from perdure.testing import call

EXAMPLE = Path(__file__).parents[2] / "examples" / "support_desk" / "desk.py"
APP = load_app(EXAMPLE)  # which also makes its neighbours importable

import order_tools  # noqa: E402
from shop import open_shop  # noqa: E402

CONFIDENT_FINDING = {"answer": "Within 30 days.", "confidence": 0.9}


class DeskScript:
    """A model for the whole desk, which tells by a request who is asking. The last reply of each repeats."""

    def __init__(self, **replies):
        passing_score = {"score": 0.9, "reason": "fine"}
        replies = {
            "judge": passing_score,
            "compare": {"conflicts": []},
            "orders": lambda request: request.results[-1],
            "clerk": CONFIDENT_FINDING,
            "rules": CONFIDENT_FINDING,
            **replies,
        }
        self.replies = {name: list(reply) if isinstance(reply, list) else [reply] for name, reply in replies.items()}
        self.requests = {}

    def __call__(self, request):
        markers = {"judge": "Score the answer", "route": "- chit_chat:", "compare": "contradict"}
        markers |= {name: agent.instructions for name, agent in APP.agents.items()}
        name = next(name for name, marker in markers.items() if marker in request.text)
        self.requests.setdefault(name, []).append(request)
        replies = self.replies.get(name, [f"{name} answers"])
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        return reply(request) if callable(reply) else reply


def call_then_echo(tool, **arguments):
    return lambda request: request.results[-1] if request.results else call(tool, **arguments)


@pytest.fixture
def start_desk(start_harness, tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_HOME", str(tmp_path))
    return lambda *script, **options: start_harness(EXAMPLE, *script, home=tmp_path, **options)


@pytest.fixture
async def call_tool(tmp_path):
    """`await use("refund", order_id=…)` calls a tool as a plain function, with a new key unless given one."""
    keys = map(str, range(1000))
    async with open_shop(f"sqlite+aiosqlite:///{tmp_path / 'shop.db'}") as shop:

        def call_tool(tool, user="ann", key=None, **arguments):
            ctx = ToolContext(user=user, deps=shop, idempotency_key=key or next(keys))
            return getattr(order_tools, tool)(ctx, **arguments)

        yield call_tool


MESSAGES_BY_INTENT = {
    "product_info": ["How much is the Brook kettle?", "Brook 水壶多少钱"],
    "policy": ["Hi, what is your return policy?", "请问退货政策是什么？"],  # noqa: RUF001
    "faq": ["What are your opening hours?", "可以开发票吗"],
    "how_to": ["How do I descale my kettle?", "磨豆机怎么清洁"],
    "order_query": ["Where is my order ORD-123456?", "Please cancel ORD-100001", "我的订单ORD-200001到哪了"],
    "return_request": ["I want to return ORD-100002.", "我要退货 ORD-100002"],
    "refund_status": ["Where is my refund for ORD-100003?", "Refund ORD-100003", "ORD-100003退款到账了吗"],
    "change_address": [
        "Change the address of ORD-100001 to 5 Elm Road, Leeds",
        "把ORD-200002的地址改成北京市朝阳路1号",
    ],
    "complaint": [
        "Where the hell is ORD-123456?",
        "Where is ORD-123456?!!!",
        "ORD-200001到哪了 气死我了",
        "我非常不满意",
        "质量问题很严重",
        "我强烈要求退款",
    ],
    "suggestion": ["I suggest a green kettle.", "建议你们出绿色的水壶"],
    "complicated": ["Let me talk to a human about ORD-123456", "转人工"],
    "greeting": ["Hello!", "你好"],
    "chit_chat": ["Hi, how are you?", "谢谢"],
    None: [
        "ORD-123456",
        "Where is ORD-1234567?",
        "Don't cancel ORD-100001",
        "Where is ORD-123456? This is the third time I ask.",
        "ORD-200001到哪了 你们还想不想做生意",
        "hi " * 10_000 + "x",
    ],
}


@pytest.mark.parametrize("intent", MESSAGES_BY_INTENT)
async def test_patterns_match_only_unambiguous_messages_in_both_languages(intent):
    router = APP.agents["desk"].resolved_strategy
    names = [route.name for route in router.routes]
    assert sorted(names) == sorted({*filter(None, MESSAGES_BY_INTENT), "unknown"}) and len(names) == 14
    assert [(await router.match(ToolContext(), goal, names)).value for goal in MESSAGES_BY_INTENT[intent]] == [
        intent
    ] * len(MESSAGES_BY_INTENT[intent])


async def test_each_intent_that_the_model_finds_takes_its_path(start_desk):
    paths = {
        "handbook": "product_info policy faq how_to",
        "orders": "order_query change_address",
        "billing": "refund_status",
        "clerk rules returns": "return_request",
        "host": "greeting chit_chat unknown",
        "": "complaint suggestion complicated",
    }
    script = DeskScript(orders="orders answers")
    harness = await start_desk(script)
    for path, intents in paths.items():
        for intent in intents.split():
            script.replies["route"] = [{"route": intent, "confidence": 0.5}]
            script.requests = {}
            result = await harness.run("About ORD-123456", user="ann")
            assert script.requests.keys() - {"route", "judge"} == set(path.split())
            expected = ("completed", f"{path.split()[-1]} answers", True) if path else ("escalated", "", False)
            assert (result.status, result.answer, "judge" in script.requests) == expected


async def test_the_handbook_is_loaded_at_the_start_and_found_in_both_languages(start_desk):
    script = DeskScript()
    harness = await start_desk(script)
    for goal, passage in {
        "What is your return policy?": "within 30 days",
        "How do I descale my kettle?": "citric acid",
        "退货政策是什么": "30 天内",
        "磨豆机怎么清洁": "切勿水洗",
        "可以开发票吗": "电子邮件",
    }.items():
        await harness.run(goal)
        assert passage in script.requests["handbook"][-1].text
    assert "route" not in script.requests


async def test_a_long_conversation_does_not_hide_the_latest_question_from_the_handbook(start_desk):
    script = DeskScript(host=(EXAMPLE.parent / "handbook" / "en.md").read_text().partition("## Payment")[0])
    harness = await start_desk(script)
    for goal in ("Hello", "What are your opening hours?"):
        await harness.run(goal, user="ann", conversation="c1")
    assert "Monday to Friday" in script.requests["handbook"][-1].text


async def test_orders_transfers_to_billing_and_a_refund_over_100_waits_for_approval(start_desk):
    script = DeskScript()
    harness = await start_desk(script)
    script.replies["orders"] = [
        call("cancel_order", order_id="ORD-100001"),
        call("transfer_to_billing"),
    ]
    script.replies["billing"] = [
        call("refund", order_id="ORD-100001", amount=100),
        lambda request: request.results[-1],
    ]
    result = await harness.run("Cancel ORD-100001", user="ann")
    assert result.agent == "billing" and "100.00 euros has been refunded" in result.answer

    script.replies["billing"] = [call_then_echo("refund", order_id="ORD-100003", amount=100.01)]
    for decision, refunded in (("reject", 0), ("approve", 10001)):
        task = await harness.start("Refund ORD-100003", user="ann")
        [pending] = await harness.pending(task)
        assert (pending.kind, pending.tool) == ("approval", "refund")
        await task.respond(pending.id, decision, by="lee")
        await task.result()
        [order] = await harness.plugin.runtime.deps.list_orders("ann", "ORD-100003")
        assert order.refunded_cents == refunded


async def test_the_judge_passes_fails_and_only_in_between_looks_for_a_refusal(start_desk):
    script = DeskScript()
    harness = await start_desk(script)
    for score, answer, status in [
        (0.8, "I cannot help with that.", "completed"),
        (0.79, "I cannot help with that.", "escalated"),
        (0.6, "抱歉 我无法帮助您。", "escalated"),
        (0.41, "I cannot cancel it, since it has been shipped.", "completed"),
        (0.4, "Welcome.", "escalated"),
        (1, "I don't know.", "escalated"),
    ]:
        script.replies |= {"host": [answer], "judge": [{"score": score, "reason": "so it seems"}]}
        assert (await harness.run("Hello")).status == status, (score, answer)


async def test_each_reason_for_a_transfer_hands_over_the_history_and_the_analysis(start_desk):
    script = DeskScript(orders=call_then_echo("get_order", order_id="ORD-123456"))
    harness = await start_desk(script)

    async def get_handoff(goal):
        result = await harness.run(goal, user="ann", conversation="c1")
        assert (result.status, result.handoff["goal"], result.handoff["user"]) == ("escalated", goal, "ann")
        assert "host answers" in result.handoff["history"]
        return result.handoff

    await harness.run("Hello", user="ann", conversation="c1")
    rule_handoff = await get_handoff("Where the hell is ORD-123456?")
    assert rule_handoff["analysis"][-1]["route"] == {
        "route": "complaint",
        "why": "A rule chose complaint.",
        "by": "rule",
    }

    script.replies["route"] = [{"route": "complaint", "confidence": 0.9}]
    model_handoff = await get_handoff("Where is ORD-123456? This is the third time I ask.")
    assert (model_handoff["reason"], model_handoff["actions"]) == ("The model chose complaint.", [])

    script.replies["route"] = [{"route": "order_query", "confidence": 0.49}]
    route_analysis = (await get_handoff("ORD-123456"))["analysis"][-1]["route"]
    assert (route_analysis["guess"], route_analysis["confidence"]) == ("order_query", 0.49)

    script.replies |= {name: [CONFIDENT_FINDING | {"confidence": 0.3}] for name in ("clerk", "rules")}
    assert "No member is sure enough" in (await get_handoff("I want to return ORD-100002."))["reason"]

    script.replies["judge"] = [{"score": 0.1, "reason": "Curt."}]
    judge_handoff = await get_handoff("Where is ORD-123456?")
    assert {"judge": {"score": 0.1, "reason": "Curt."}} in judge_handoff["analysis"] and "shipped" in judge_handoff[
        "draft"
    ]
    assert [action["call"] for action in judge_handoff["actions"]] == ['get_order(order_id="ORD-123456")']


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("get_order", {}),
        ("track_return", {}),
        ("change_address", {"address": "5 Elm Road"}),
        ("cancel_order", {}),
        ("create_return", {}),
        ("refund", {"amount": Decimal(1)}),
    ],
)
async def test_a_customer_reaches_only_their_own_orders(call_tool, tool, arguments):
    for order_id in ("ORD-100001", "ORD-999999"):
        with pytest.raises(ToolError, match=f"no order {order_id}, only ORD-200001, ORD-200002.$"):
            await call_tool(tool, user="wei", order_id=order_id, **arguments)
    with pytest.raises(ToolError, match="not signed in"):
        await call_tool(tool, user=None, order_id="ORD-100001", **arguments)


@pytest.mark.parametrize(
    ("tool", "arguments", "expected_message"),
    [
        ("change_address", {"order_id": "ORD-123456", "address": "5 Elm Road"}, "only before it is shipped"),
        ("cancel_order", {"order_id": "ORD-123456"}, "only before it is shipped"),
        ("create_return", {"order_id": "ORD-123456"}, "after delivery"),
        ("create_return", {"order_id": "ORD-100004"}, "Returns close after 30 days"),
        ("refund", {"order_id": "ORD-100002", "amount": Decimal(1)}, "once it is cancelled, or is back"),
        ("refund", {"order_id": "ORD-100003", "amount": Decimal("249.01")}, "249.00 euros that was paid"),
        ("refund", {"order_id": "ORD-100003", "amount": Decimal(-1)}, "from 0.01"),
    ],
)
async def test_the_shop_rejects_a_change_that_violates_its_policy(call_tool, tool, arguments, expected_message):
    original_orders = await call_tool("get_order")
    with pytest.raises(ToolError, match=expected_message):
        await call_tool(tool, **arguments)
    assert await call_tool("get_order") == original_orders


async def test_changes_are_persisted(call_tool):
    await call_tool("change_address", order_id="ORD-100001", address="5 Elm Road")
    assert "arrive at 5 Elm Road" in await call_tool("get_order", order_id="ORD-100001")
    assert "no return" in await call_tool("track_return", order_id="ORD-100002")
    await call_tool("create_return", order_id="ORD-100002", reason="Too small")
    assert "is open" in await call_tool("track_return", order_id="ORD-100002")


async def test_a_second_attempt_at_a_refund_gets_its_receipt_and_a_second_refund_is_refused(call_tool):
    attempts = [await call_tool("refund", key="same", order_id="ORD-100003", amount=Decimal(90)) for _ in range(2)]
    assert attempts == ["90.00 euros has been refunded for ORD-100003."] * 2
    with pytest.raises(ToolError, match="only once"):
        await call_tool("refund", order_id="ORD-100003", amount=Decimal(90))


async def test_only_one_of_three_concurrent_refunds_is_paid(start_desk):
    harness = await start_desk(DeskScript(billing=call_then_echo("refund", order_id="ORD-100003", amount=90)))
    results = await asyncio.gather(*(harness.run("Refund ORD-100003", user="ann") for _ in range(3)))
    assert sorted("only once" in result.answer for result in results) == [False, True, True]


async def test_the_shop_is_seeded_only_once(database_url):
    url = database_url.replace("sqlite:", "sqlite+aiosqlite:")
    async with open_shop(url) as shop:
        await shop.update_order("ann", "ORD-100001", "key", lambda order: order.cancel_order())
    async with open_shop(url) as shop:
        assert [order.status for order in await shop.list_orders("ann", "ORD-100001")] == ["cancelled"]


async def test_one_command_runs_it_with_the_strong_model_routing_and_checking_and_the_cheap_one_writing(project):
    script = DeskScript(
        route={"route": "return_request", "confidence": 0.9},
        clerk=[
            call("create_return", order_id="ORD-100002"),
            lambda request: CONFIDENT_FINDING | {"answer": request.results[0]},
        ],
    )
    project.script_model(script)
    command = "run", "ORD-100002 is too small, so I would send it back", "--app", EXAMPLE, "--user", "ann"
    command_result = await project.run_command(
        *command, DESK_STRONG_MODEL="openai-chat:strong", DESK_CHEAP_MODEL="openai-chat:cheap"
    )
    assert command_result.exit_code == 0, command_result.stderr
    assert "returns answers" in command_result.stdout
    assert "The return of ORD-100002 is open" in script.requests["returns"][0].text
    assert "within 30 days" in script.requests["rules"][0].text
    models = {name: {request.body["model"] for request in requests} for name, requests in script.requests.items()}
    cheap_models = dict.fromkeys(("clerk", "rules", "compare", "returns"), {"cheap"})  # noqa: RUF024
    assert models == {"route": {"strong"}, "judge": {"strong"}, **cheap_models}


@pytest.mark.real_model
@pytest.mark.timeout(900)
async def test_the_local_model_answers_an_order_question_and_a_policy_question(start_desk):
    harness = await start_desk(model=None, lease_seconds=60)
    results = []
    for goal in ("Where is my order ORD-123456?", "What is your return policy?"):
        results.append(result := await harness.run(goal, user="ann"))
        print(*(f"{action.name}: {action.text!r}" for action in await harness.actions(result)), result, sep="\n")
    order, policy = results
    assert (order.status, order.usage.tool_calls) == ("completed", 1) and "Utrecht" in order.answer
    assert policy.status == "completed" and "30 days" in policy.answer

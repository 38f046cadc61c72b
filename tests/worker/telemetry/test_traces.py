import threading

import pytest
import structlog.testing
from opentelemetry import trace
from temporalio.worker import Replayer

from perdure import Agent, KnowledgeStore, Masking, MemoryStore, PerdureError, TaskFailed, ToolError, tool
from perdure.services.telemetry import destinations, exporters
from perdure.testing import Raw, call
from tests.support.collector import stop_harness
from tests.support.histories import reset_workflow_to_start
from tests.support.processes import wait_until
from tests.support.teams import TeamScript, make_agent

tracer = trace.get_tracer("shop")
KEY = "sk-live0123456789abcdefghijklmn"


@tool(effect="read")
def get_price(item: str) -> str:
    """Look up a price."""
    with tracer.start_as_current_span("SELECT prices", attributes={"db.url": "postgres://shop:hunter2@db/shop"}):
        return f"{item}: 40"


@tool(approval=True)
async def issue_refund(amount: int) -> str:
    """Refund."""
    return f"refunded {amount}"


@tool(effect="transactional")
async def book_payment(amount: int) -> str:
    """Record a payment."""
    return "booked"


async def test_a_team_is_one_trace_through_two_workers_new_runs_a_replay_and_a_reset(
    start_harness, collector, database_url
):
    clerk = make_agent("clerk", tools=[get_price, issue_refund, book_payment])
    desk = make_agent("desk", strategy="pipeline", members=[clerk, make_agent("editor")])
    steps = [
        ["I need its price.", call("get_price", item="pot")],
        call("issue_refund", amount=40),
        call("book_payment", amount=40),
    ]
    team_script = TeamScript(clerk=[*steps, "Refunded."], editor="Refunded, with thanks.")
    first_worker = await start_harness(desk, team_script, database_url=database_url, history_events=20)
    task = await first_worker.start("Refund the pot.", user="u17", conversation="spring")
    [pending] = await first_worker.pending(task)
    await stop_harness(first_worker)
    assert "execute_tool get_price" in [span.name for span in collector.spans]

    second_worker = await start_harness(
        desk, team_script, database_url=database_url, task_queue=first_worker.settings.task_queue
    )
    await task.respond(pending.id, "approve", by="ann")
    result = await task.result()
    temporal = second_worker.client.temporal
    member = (await second_worker.plugin.runtime.tasks.find_tasks())[1]
    history = await temporal.get_workflow_handle(member.id).fetch_history()
    assert history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    await Replayer(workflows=[], plugins=[second_worker.plugin]).replay_workflow(history)
    await reset_workflow_to_start(second_worker.client.temporal, task.id)
    assert (await second_worker.client.task(task.id).result()).answer == result.answer
    await stop_harness(second_worker)

    assert collector.format_tree() == [
        "invoke_workflow desk",
        "  invoke_agent desk",
        "    invoke_agent clerk",
        "      chat scripted",
        "      execute_tool get_price",
        "        SELECT prices",
        "      chat scripted",
        "      wait approval",
        "      execute_tool issue_refund",
        "      chat scripted",
        "      execute_tool book_payment",
        "      chat scripted",
        "    invoke_agent editor",
        "      chat scripted",
    ]
    common_values = {
        (span.trace_id, span["user.id"], span["gen_ai.conversation.id"], span["perdure.task.id"])
        for span in collector.spans
    }
    assert common_values == {(member.root, "u17", "spring", task.id)}
    [root] = collector.find_spans("invoke_workflow desk")
    chats = collector.find_spans("chat scripted")
    assert root.resource["service.name"] == "perdure"
    assert root["gen_ai.output.messages"][0]["parts"] == [{"type": "text", "content": result.answer}]
    assert sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in collector.spans) == (
        result.usage.input_tokens
    )
    assert chats[0]["gen_ai.provider.name"] == "openai"
    assert chats[0]["perdure.thought"] == "I need its price."
    [price_span] = collector.find_spans("execute_tool get_price")
    tool_call = chats[0]["gen_ai.output.messages"][0]["parts"][1]
    assert tool_call["id"] == price_span["gen_ai.tool.call.id"]
    assert tool_call["arguments"] == {"item": "pot"}
    assert chats[1]["gen_ai.input.messages"][0]["parts"][0]["response"] == price_span["gen_ai.tool.call.result"]
    [wait_span] = collector.find_spans("wait approval")
    [refund_span] = collector.find_spans("execute_tool issue_refund")
    assert wait_span["perdure.decision"] == "approve"
    assert wait_span["perdure.decided_by"] == "ann"
    assert root.start_time <= wait_span.start_time < wait_span.end_time <= refund_span.start_time < root.end_time


@pytest.mark.parametrize(("prefix", "provider_name"), [("openai-chat", "openai"), ("azure", "azure.ai.openai")])
async def test_attribute_names_follow_the_genai_conventions(
    start_harness, collector, start_model_server, prefix, provider_name
):
    desk = make_agent("desk", strategy="pipeline", members=[make_agent("clerk"), make_agent("editor")])
    harness = await start_harness(desk, model=start_model_server(lambda _: "Done.").model(f"{prefix}:any"))
    result = await harness.run("Go.")
    await stop_harness(harness)
    [root] = collector.find_spans("invoke_workflow desk")
    [clerk] = collector.find_spans("invoke_agent clerk")
    chat = collector.find_spans("chat any")[0]
    names = {name for span in collector.spans for name in span.attributes}
    assert not names & {"gen_ai.workflow.name", "gen_ai.agent.id"}
    assert root["gen_ai.agent.name"] == "desk"
    assert clerk["gen_ai.agent.name"] == "clerk"
    assert {span["perdure.root_agent"] for span in collector.spans} == {"desk"}
    assert clerk["perdure.workflow.id"].startswith(result.task_id)
    assert chat["gen_ai.provider.name"] == provider_name
    assert chat["gen_ai.response.finish_reasons"] == ["stop"]
    assert [set(span["gen_ai.output.messages"][0]) for span in (root, chat)] == [{"role", "parts"}] * 2


async def test_tool_arguments_and_results_are_structured_within_the_limits_of_otlp(start_harness, collector):
    nested_value = "leaf"
    for _ in range(40):
        nested_value = {"child": nested_value}

    @tool(effect="read")
    def get_account(number: int) -> dict:
        """Look up an account."""
        return {"serial": 2**70, "closed": None, "tree": nested_value}

    harness = await start_harness(Agent("clerk", tools=[get_account]), call("get_account", number=7), "Done.")
    await harness.run("Go.")
    await stop_harness(harness)
    [span] = collector.find_spans("execute_tool get_account")
    assert span["gen_ai.tool.call.arguments"] == {"number": 7}
    assert span["gen_ai.tool.call.result"]["serial"] == str(2**70)
    assert span["gen_ai.tool.call.result"]["closed"] is None
    assert "leaf" in str(span["gen_ai.tool.call.result"]["tree"])


async def test_failures_are_marked_and_a_retried_call_is_one_span(start_harness, collector):
    attempts = []

    @tool(effect="idempotent", backoff=0.001)
    async def fail_twice() -> str:
        """Succeed on the third attempt."""
        attempts.append(1)
        return str(1 / (len(attempts) // 3))

    @tool
    async def drop_connection() -> str:
        """Raise a connection error."""
        raise ConnectionError("connection reset")

    @tool(effect="read")
    async def raise_tool_error() -> str:
        """Raise a tool error."""
        raise ToolError("Not yours")

    overload_response, unauthorized_response = (
        Raw({"error": {"message": "No"}}, status, {"retry-after": "0.01"}) for status in (503, 401)
    )
    script = [
        overload_response,
        call("fail_twice"),
        call("raise_tool_error"),
        call("undeclared_tool"),
        call("drop_connection"),
        unauthorized_response,
        "Recovered.",
    ]
    harness = await start_harness(Agent("a", tools=[fail_twice, drop_connection, raise_tool_error]), *script)
    task = await harness.start("Go.")
    await task.respond((await harness.pending(task))[0].id, "reject")
    with pytest.raises(TaskFailed):
        await task.result()
    await reset_workflow_to_start(harness.client.temporal, task.id)
    assert (await harness.client.task(task.id).result()).answer == "Recovered."
    await stop_harness(harness)

    collector.format_tree()
    error_types_by_span = {}
    for span in sorted(collector.spans, key=lambda span: span.end_time):
        error_types_by_span.setdefault(span.name, []).append(span.attributes.get("error.type"))
    assert error_types_by_span == {
        "chat scripted": ["UnavailableError", None, None, None, None, "PerdureError", None],
        "execute_tool fail_twice": [None],
        "execute_tool raise_tool_error": ["tool_error"],
        "execute_tool unknown": ["unknown_tool"],
        "execute_tool drop_connection": ["unknown_outcome"],
        "wait unknown_outcome": [None],
        "note error": ["failed"],
        "invoke_agent a": ["failed", None],
        "invoke_workflow a": ["failed"],
    }
    assert collector.find_spans("execute_tool fail_twice")[0]["perdure.attempts"] == 3
    assert "connection reset" in collector.find_spans("execute_tool drop_connection")[0].error_message
    assert "refused the key" in collector.find_spans("invoke_workflow a")[0].error_message


async def test_searches_are_spans_under_the_agent_or_its_tool(start_harness, collector, tmp_path):
    replies = [call("search_knowledge", query="parcel to Norway"), "Six euros [post.md].", {"facts": []}]
    harness = await start_harness(Agent("faq", knowledge="shop", memory=True), *replies)
    (tmp_path / "post.md").write_text("A parcel to Norway costs six euros.")
    async with KnowledgeStore.open(harness.settings) as knowledge, MemoryStore.open(harness.settings) as memory:
        await knowledge.load(tmp_path / "post.md", collection="shop")
        await memory.add("The user lives in Oslo.", user="ann")
    task = await harness.start("What does it cost to send it to me?", user="ann")
    await task.result()
    await harness.settled(task)
    await reset_workflow_to_start(harness.client.temporal, task.id)
    await harness.client.task(task.id).result()
    await harness.settled(task)
    await stop_harness(harness)
    assert collector.format_tree()[2:8] == [
        "    retrieval knowledge",
        "    retrieval memory",
        "    chat scripted",
        "    execute_tool search_knowledge",
        "      retrieval knowledge",
        "    chat scripted",
    ]
    _, search_span = collector.find_spans("retrieval knowledge")
    [recall_span] = collector.find_spans("retrieval memory")
    [document] = search_span["gen_ai.retrieval.documents"]
    assert search_span["gen_ai.retrieval.query.text"] == "parcel to Norway"
    assert document["id"] == "post.md"
    assert 0.5 < document["score"] <= 1
    assert "Oslo" in recall_span["gen_ai.retrieval.documents"][0]["content"]


@pytest.mark.parametrize("include_content", [True, False])
async def test_secrets_are_always_redacted_and_content_is_exported_only_if_enabled(
    start_harness, collector, include_content
):
    @tool(effect="read")
    async def log_in(password: str, token: str) -> str:
        """Log in."""
        return f"Welcome to PT-123456 \x00\ud83d{' ' * 7965}{KEY} {'x' * 9000}"

    masking = Masking({"patient": r"PT-\d{6}"}, enabled=False)
    script = [
        [f"Trying {KEY}", call("log_in", password="opensesame", token="abc"), call("get_price", item="pot")],
        "Teapot",
    ]
    agent = Agent("a", "Be brief.", tools=[log_in, get_price], masking=masking)
    harness = await start_harness(agent, *script, trace_content=include_content)
    await harness.run("Hello, my password is swordfish9")
    await stop_harness(harness)
    assert len(collector.format_tree()) == 7
    exported_text = collector.received_bytes.decode(errors="ignore")
    assert [
        secret
        for secret in ("sk-live", "opensesame", 'abc"', "swordfish", "hunter2", "PT-12")
        if secret in exported_text
    ] == []
    content_texts = ("Hello", "Be brief", "Trying [key]", "Welcome to [patient]", "pot: 40", "Teapot")
    assert {text in exported_text for text in content_texts} == {include_content}
    assert "x" * 100 not in exported_text


@pytest.mark.parametrize("exporter", ["otlp", "console"])
async def test_no_content_is_exported_by_default(start_harness, collector, monkeypatch, capsys, exporter):
    content_names = ("gen_ai.input.messages", "gen_ai.memory.query.text", "gen_ai.memory.records")

    @tool(effect="read", retries=0)
    def find_item(item: str) -> str:
        """Look with a library that traces its own calls."""
        with tracer.start_as_current_span("library", attributes=dict.fromkeys(content_names, item) | {"rows": 1}):
            raise LookupError(f"There is no {item}")

    monkeypatch.delenv("PERDURE_TRACE_CONTENT")
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", exporter)
    harness = await start_harness(
        Agent("a", "Sell teapots.", tools=[find_item]), call("find_item", item="teapot"), "No teapot."
    )
    with structlog.testing.capture_logs():
        await harness.run("Find my teapot.")
    await stop_harness(harness)
    exported_text = collector.received_bytes.decode(errors="ignore") + capsys.readouterr().err
    assert "execute_tool find_item" in exported_text
    assert "LookupError" in exported_text
    assert "teapot" not in exported_text


async def test_sampling_keeps_or_drops_whole_traces(start_harness, collector, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    harness = await start_harness(
        Agent("a", tools=[get_price]), lambda request: "Done." if request.results else call("get_price", item="pot")
    )
    roots = set()
    while len({int(root[16:], 16) < 2**63 for root in roots}) < 2:
        roots.add((await harness.actions(await harness.run("Go.")))[0].root)
    await stop_harness(harness)
    sampled_roots = {root for root in roots if int(root[16:], 16) < 2**63}
    assert {span.trace_id for span in collector.spans} == sampled_roots
    assert len(collector.format_tree()) == 6 * len(sampled_roots)


async def test_a_failing_collector_blocks_neither_a_task_nor_shutdown(start_harness, collector, monkeypatch):
    monkeypatch.setattr(exporters, "FLUSH_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    unblock_event = threading.Event()
    collector.is_rate_limited = lambda path: not unblock_event.wait()  # every request hangs until the event is set
    collector.response_statuses = [503]
    harness = await start_harness(Agent("a"), "Hello.")
    try:
        assert (await harness.run("Hi.")).answer == "Hello."
        await wait_until(lambda: collector.requests)
        await harness.plugin.telemetry.traces.close()
        assert not collector.spans
    finally:
        unblock_event.set()
    await wait_until(lambda: len(collector.spans) == 3)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "collector:4318"}, "OTEL_EXPORTER_OTLP_ENDPOINT is not an HTTP address"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "PROTOCOL='grpc'.*http/protobuf"),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "'zipkin'.*otlp, console or none"),
        ({"OTEL_BSP_MAX_QUEUE_SIZE": "-1"}, "max_queue_size.*OTEL_"),
        ({"LANGFUSE_PUBLIC_KEY": "pk"}, "LANGFUSE_SECRET_KEY is not set"),
    ],
)
async def test_an_invalid_variable_is_reported_at_startup(start_harness, collector, monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(PerdureError, match=message):
        await start_harness(Agent("a"))


@pytest.mark.parametrize("assignment", ["OTEL_SDK_DISABLED=true", "OTEL_TRACES_EXPORTER=none"])
def test_tracing_can_be_disabled(collector, monkeypatch, assignment):
    assert destinations.read_exporter_names() == {"otlp"}
    monkeypatch.setenv(*assignment.split("="))
    assert destinations.read_exporter_names() == set()

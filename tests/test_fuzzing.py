"""For any input, each parser returns a usable value or raises its own error type with the cause."""

import asyncio
import json
from graphlib import TopologicalSorter

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from perdure import Agent, PerdureError, tool
from perdure.app.app import App, build_declared_definition
from perdure.app.definition import ToolSpec
from perdure.app.loading import yaml_app
from perdure.app.signature import InvalidArgumentsError
from perdure.core.payloads.contract import get_type_adapter
from perdure.core.payloads.plans import DependencyPlan, PlanStep
from perdure.core.settings import Settings
from perdure.evals import loading
from perdure.evals.cases import Case
from perdure.model import protocols
from perdure.model.structured_output import ReplyType
from perdure.store.exchange import RequestedCall
from perdure.tools.arguments import substitute_references
from tests.app.loading.test_yaml_app import MODULE_SOURCE
from tests.support.fuzzing import (
    create_seeded_settings,
    generate_altered_json,
    generate_junk_text,
    generate_spliced_text,
)
from tests.support.strategies import make_plan, make_step, make_tool_step


@tool(name="stock", effect="read")
def count_stock(item: str) -> int:
    """Count an item."""
    return 1


def encode_strict_json(value):
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode()


ARGUMENTS = {"item": "tea", "where": {"rows": [1, 2.5]}}
CALLS = [{"name": "stock", "arguments": ARGUMENTS}, {"function": {"name": "stock", "arguments": '{"item": "a"}'}}]
WORDS = ["<tool_call>", "</tool_call>", "\nAction:", "\nAction Input:", "\nFinal Answer:", "\nObservation:", "```json"]


def generate_replies(protocol):
    valid_reply = protocols.format_reply(
        protocol, "Hm.", [RequestedCall(id="", tool="stock", arguments=ARGUMENTS)] * 2, has_fault=False
    )
    frames = (
        ["<tool_call>%s</tool_call>", "```json\n%s\n```"] if protocol == "json" else ["Action: a\nAction Input: %s"]
    )
    data = st.sampled_from([CALLS, CALLS[0], ARGUMENTS]).flatmap(generate_altered_json)
    return (
        generate_spliced_text(valid_reply, *WORDS)
        | st.builds(str.__mod__, st.sampled_from(frames), data)
        | generate_junk_text(*WORDS)
    )


@pytest.mark.parametrize("protocol", ["json", "text"])
@create_seeded_settings(80)
@given(data=st.data(), tools=st.booleans())
def test_a_corrupted_reply_parses_to_calls_an_answer_or_a_fault(protocol, data, tools):
    reply = protocols.parse_reply(protocol, text := data.draw(generate_replies(protocol)), tools)
    assert not (reply.calls and reply.fault) and (reply.fault != "format" or reply.detail)
    assert encode_strict_json(
        [
            reply.text,
            reply.detail,
            [call.to_payload() for call in reply.calls],
            protocols.parse_partial_reply(protocol, text),
        ]
    )
    assert encode_strict_json(protocols.format_reply(protocol, reply.text, reply.calls, has_fault=bool(reply.fault)))


PLAN = make_plan(
    make_tool_step("a", "stock", item="$old.name"),
    make_tool_step("b", "stock", item="Twice $a.0", more=["$a"]),
    make_step("c", "a", "b", member="clerk", priority=3, criterion="Exact."),
)
PLANNER = {"tools": {"stock": ToolSpec.from_tool(count_stock)}, "members": {"clerk": ""}, "given": {"done": ["old"]}}
REFERENCES = ["$a", "$c.x", "$b.", "$$", "$z", "$é", "a", "c", "old", "stock", "clerk"]


@create_seeded_settings(150)
@given(
    generate_altered_json(PLAN, *REFERENCES)
    | generate_spliced_text(f"Here:\n```json\n{json.dumps(PLAN)}\n```", *REFERENCES)
    | generate_junk_text('"steps"')
)
def test_a_corrupted_plan_is_valid_or_is_rejected_with_a_detail(text):
    reply = protocols.ParsedReply(text)
    reply = asyncio.run(ReplyType({}, get_type_adapter(DependencyPlan), PLANNER).parse_output(reply, restore=None))
    plan = reply.output
    if reply.fault:
        assert plan is None and reply.detail.encode()
        return
    steps = [PlanStep.model_validate(step) for step in json.loads(encode_strict_json(plan))["steps"]]
    order = list(TopologicalSorter({step.id: step.after for step in steps}).static_order())
    assert sorted(set(order) - {"old"}) == sorted(step.id for step in steps)
    assert all(step.tool in (None, "", "stock") and step.member in (None, "", "clerk") for step in steps)
    assert encode_strict_json([step.to_payload() for step in steps])


RESULT = {"rows": [{"n": 1}, '{"n": 2}'], "n": None}
paths = st.lists(st.sampled_from([".rows", ".rows.0", ".1", ".n", ".0", ".-1", ".", " $a", "$b"]), max_size=3)


@create_seeded_settings(150)
@given(
    paths.map("".join),
    st.just(RESULT) | generate_altered_json(RESULT) | generate_spliced_text(json.dumps(RESULT)) | st.just("[" * 5000),
)
def test_a_step_reference_resolves_or_raises_invalid_arguments(path, result):
    try:
        arguments = substitute_references(
            {"whole": f"$a{path}", "within": [f"It is $a{path}!", "$5", 5]}, {"a": result}
        )
    except InvalidArgumentsError as error:
        assert "does not exist" in str(error)
    else:
        assert RequestedCall(id="", tool="f", arguments=arguments).to_payload() and encode_strict_json(arguments)
        assert arguments["within"][1:] == ["$5", 5]


SERVER = {"mcp": "http://127.0.0.1:1/mcp", "headers": {"A": "b"}, "tools": {"get": {"effect": "read"}}}
DESK = {
    "name": "desk",
    "instructions": {"mcp": "serve --quietly", "prompt": "brief", "arguments": {"a": "b"}},
    "model": {"name": "openai-chat:a", "price": [1, 2.5], "fallback": "openai-chat:b"},
    "model_settings": {"temperature": 0.1},
    "output": "code:Reply",
    "budget": {"steps": 5, "cost_usd": 0.5},
    "checks": ["code:polite", {"rubric": "Kind."}],
    "tools": [{"tool": "code:refund", "approval": "code:large", "timeout": 5, "breaker": {"calls": 4}}, SERVER],
    "masking": {"patterns": {"badge": "B-[0-9]+"}},
    "memory": {"min_importance": 5},
    "knowledge": ["faq"],
    "grading": {"rubric": "Right.", "share": 0.5},
}
ROUTER = {"name": "router", "routes": [{"name": "all", "to": "flow", "patterns": ["."]}]}
GRAPH = {
    "name": "graph",
    "state": "code:Reply",
    "nodes": {"draft": {"agent": "desk", "into": "text"}, "tidy": {"import": "code:polite"}},
    "edges": [["draft", "tidy"], {"source": "tidy", "target": "draft", "when": "code:polite"}],
    "merge": {"text": "add"},
}
AGENTS = [{"name": "top", "strategy": ROUTER}, {"name": "flow", "strategy": GRAPH}, DESK]
APP = {"lifespan": "code:lifespan", "agents": AGENTS}
IMPORTS = ["code:LIMIT", "code:Reply", "code:refund", "code:lifespan"]
IMPORTS += [{"import": path} for path in IMPORTS]
YAML = ["<<: ", "&a ", "*a", "\n- ", "\n---\n", "? ", "!!", "~"]


@pytest.fixture(scope="module")
def app_directory(tmp_path_factory):
    (app_directory := tmp_path_factory.mktemp("fuzzing")).joinpath("code.py").write_text(MODULE_SOURCE)
    return app_directory


@create_seeded_settings(30)
@given(
    text=st.just(json.dumps(APP))
    | generate_altered_json(APP, "top", *IMPORTS)
    | generate_spliced_text(yaml.dump(APP), *YAML)
    | generate_junk_text(*YAML)
)
def test_a_corrupted_app_loads_or_is_rejected_with_a_line_number(app_directory, text):
    (path := app_directory / "app.yaml").write_text(text, encoding="utf-8")
    try:
        app = yaml_app.load_yaml_app(path)
    except PerdureError as error:
        assert "app.yaml, line " in str(error) and text != json.dumps(APP)
    else:
        assert build_declared_definition(app).to_payload()


CASE = {
    "name": "tea",
    "goal": "Any tea?",
    "user": "ann",
    "permissions": ["read"],
    "context": {"plan": "gold"},
    "budget": {"steps": 3, "seconds": 1.5},
    "results": {"stock": 3},
    "status": ["completed"],
    "answer": {"n": 3},
    "contains": "3",
    "check": "code:polite",
    "rubric": "Right.",
    "steps": ["stock"],
    "tools": ["stock", {"name": "stock", "arguments": {"item": "tea"}, "result": 3}],
}
SUITE = {"thresholds": {"p50": "2s", "accuracy": 0.5}, "defaults": {"agent": "shop"}, "cases": [CASE, {"goal": "Hi"}]}
SUITES = {
    "cases.yaml": st.just(json.dumps(SUITE))
    | generate_altered_json(SUITE)
    | generate_spliced_text(yaml.dump(SUITE), *YAML)
    | generate_junk_text(*YAML),
    "cases.jsonl": st.just(json.dumps(CASE))
    | generate_altered_json(CASE)
    | generate_spliced_text(json.dumps(CASE))
    | generate_junk_text('{"goal":'),
}


@pytest.mark.parametrize("name", SUITES)
@create_seeded_settings(30)
@given(data=st.data())
def test_corrupted_cases_load_or_are_rejected_with_a_line_number(app_directory, name, data):
    (path := app_directory / name).write_text(text := data.draw(SUITES[name]), encoding="utf-8")
    try:
        suite = asyncio.run(
            loading.load_suite(path, [], App([Agent("shop", tools=[count_stock])]), Settings(home=app_directory))
        )
    except PerdureError as error:
        assert f"{name}, line " in str(error) and text not in map(json.dumps, [SUITE, CASE])
    else:
        assert suite.cases and encode_strict_json(suite.thresholds)
        assert all(
            Case.model_validate_json(encode_strict_json(case.to_payload())).build_trial("skip", None).to_payload()
            for case in suite.cases
        )

"""Apps written in YAML."""

import codecs
import random
import re
import textwrap
from pathlib import Path

import pytest

from perdure import MCP, Agent, Breaker, Budget, Model, PerdureError
from perdure.app.loading.loader import load_app
from perdure.strategies import Judge, Node
from perdure.strategies.base import Strategy
from perdure.testing import call
from tests.app.mcp.conftest import HttpMcpServer

EXAMPLE = Path(__file__).parents[3] / "examples" / "yaml_desk" / "app.yaml"
MODULE_SOURCE = """
from pydantic import BaseModel
from perdure import tool

class Reply(BaseModel):
    text: str

@tool(effect="idempotent", permission="refunds")
def refund(amount: int): ...
def large(amount): return amount > 100
def needs_more(reason, amount): ...
def brief(ctx): return "Be brief."
def polite(ctx, answer): ...
def lifespan(): yield 1
LIMIT = 3
"""
FULL_APP_YAML = """\
x-shop: &shop
  mcp: http://127.0.0.1:1/mcp
  headers:
    Authorization: Bearer ${TOKEN:-none}
lifespan: code:lifespan
agents:
  - name: desk
    description: no
    instructions: {import: code:brief}
    model: {name: "openai-chat:a", price: [1, 2.5], fallback: "openai-chat:b"}
    model_settings: {temperature: 0.10, stop: [no, 007, "1"], seed: 1, stream: false}
    output: code.Reply
    budget:
      steps: ${STEPS:-5}
    checks: [code:polite]
    asks: yes
    undo_on: [failed]
    tools:
      - tool: code:refund
        approval: code:large
        version: 1.10
        breaker: {calls: 4}
      - <<: *shop
        include: [get_*]
        tools:
          get_order: {effect: read}
  - name: other
    strategy:
      name: router
      routes:
        - name: all
          to: desk
          patterns: [.]
    instructions: |
      Prix en €: $${price}
      Deux lignes.
"""


@pytest.fixture
def load_yaml(tmp_path):
    (tmp_path / "code.py").write_text(MODULE_SOURCE)  # the standard library has a module of this name too

    def load_yaml(source):
        path = tmp_path / "app.yaml"
        path.write_bytes(source if isinstance(source, bytes) else textwrap.dedent(source).encode())
        return load_app(path)

    return load_yaml


def test_each_field_is_read_as_the_type_that_its_class_declares(load_yaml, monkeypatch):
    monkeypatch.setenv("STEPS", "7")
    desk, other = load_yaml(FULL_APP_YAML).agents.values()
    refund, server = desk.tools
    assert desk.description == "no"
    assert desk.asks is True
    assert desk.budget == Budget(steps=7)
    assert desk.undo_on == ["failed"]
    assert desk.model == Model("openai-chat:a", price=(1, 2.5), fallback="openai-chat:b")
    assert desk.model_settings == {"temperature": 0.1, "stop": ["no", "007", "1"], "seed": 1, "stream": False}
    assert [imported.__name__ for imported in (desk.instructions, desk.output, *desk.checks)] == [
        "brief",
        "Reply",
        "polite",
    ]
    options = refund.options
    assert options.version == "1.10"
    assert options.permission == "refunds"
    assert options.breaker == Breaker(calls=4)
    assert options.approval(101)
    assert isinstance(server, MCP)
    assert other.instructions == "Prix en €: ${price}\nDeux lignes.\n"


@pytest.mark.parametrize(
    ("yaml_line", "dropped_text"),
    [
        ("instructions: Post to #support and never refund over 100.", "#support and never refund over 100."),
        ("instructions: Ask about order # 1042 first.", "# 1042 first."),
        ("instructions: Be brief.  #1 rule: no refunds", "#1 rule: no refunds"),
        ("instructions: Post to\n      #support when done.", "#support when done."),
        ("instructions: #support is yours.\n      Be brief.", "#support is yours."),
        ("description: #1 desk", "#1 desk"),
        ("topics:\n      - #orders", "#orders"),
        ("model_settings:\n      stop:\n        - END #now", "#now"),
        ("tools:\n      - mcp: [shop]\n        env:\n          CHANNEL: to #support", "#support"),
    ],
)
def test_text_that_a_yaml_comment_would_truncate_is_refused(load_yaml, yaml_line, dropped_text):
    with pytest.raises(PerdureError, match=rf"line \d.*the # .*would drop '{re.escape(dropped_text)}'.*in quotes"):
        load_yaml(f"agents:\n  - name: desk\n    {yaml_line}\n".encode())


def test_comments_and_hashes_that_truncate_no_text_are_accepted(load_yaml):
    desk = load_yaml("""
        agents: #all of them
          - name: desk # the only one
            #asks: true
            description: We use C# and issue#7  # 2 reasons
            instructions: "Post to #support." #quoted
            asks: false #for now
            budget:
              steps: 20 # 20 is enough
            undo_on:
              - failed #only
              #- cancelled
            tools:
              - code:refund #pays
                #effect: once
            model_settings:
              seed: 1 #fixed
              stop:
                - |
                  Post to #support
        """).get_agent(None)
    assert desk.description == "We use C# and issue#7"
    assert desk.instructions == "Post to #support."
    assert desk.budget.steps == 20
    assert desk.model_settings == {"seed": 1, "stop": ["Post to #support\n"]}


def test_a_team_names_its_members_in_any_order_and_its_strategy_takes_options(load_yaml):
    app = load_yaml("""
        agents:
          desk:
            strategy:
              name: router
              threshold: 0.7
              routes:
                - {name: money, to: chain, patterns: ['refund|\\d+']}
                - {name: legal, escalate: yes, when: code:polite}
            checks: [{rubric: It is kind.}]
          chain: {strategy: pipeline, members: [flow, writer]}
          flow:
            strategy:
              name: graph
              state: code:Reply
              nodes:
                draft: {agent: writer, into: text}
                tidy: {import: code:polite}
              edges: [[draft, tidy], {source: tidy, target: draft, when: code:polite}]
          writer:
        """)
    desk = app.get_agent(None)
    flow = app.agents["flow"].strategy
    money, legal = desk.strategy.routes
    assert [agent.name for agent in app.list_reachable_agents(desk)] == ["desk", "chain", "flow", "writer"]
    assert desk.strategy.threshold == 0.7
    assert money.patterns[0].pattern == r"refund|\d+"
    assert legal.escalate is True
    assert desk.checks == [Judge("It is kind.")]
    assert flow.nodes["draft"] == Node("writer", into="text")
    assert flow.nodes["tidy"].__name__ == "polite"


def test_a_field_accepts_a_boolean_or_an_options_mapping(load_yaml):
    source = "agents:\n  a: {memory: yes, knowledge: faq}\n  b: {memory: {}, knowledge: [faq]}\n  c: {memory: no}"
    a, b, c = load_yaml(source).agents.values()
    expected = Agent("x", memory=True, knowledge="faq")
    assert (a.memory, a.knowledge) == (b.memory, b.knowledge) == (expected.memory, expected.knowledge)
    assert c.memory is False


@pytest.mark.parametrize("name", sorted(Strategy.registry))
def test_every_strategy_can_be_written_with_options(load_yaml, name):
    with pytest.raises(PerdureError, match=r"strategy\.nonsense: unknown field"):
        load_yaml(f"agents:\n  a:\n    strategy: {{name: {name}, nonsense: 1}}")


def test_agents_may_be_a_mapping_by_name(load_yaml):
    agents = load_yaml("agents:\n  a:\n  b:\n    instructions: Hello\n    tools:\n").agents
    assert {name: agent.instructions for name, agent in agents.items()} == {"a": "", "b": "Hello"}


@pytest.mark.parametrize(
    "file_bytes",
    [
        codecs.BOM_UTF8 + FULL_APP_YAML.encode(),
        FULL_APP_YAML.replace("\n", "\r\n").encode(),
        FULL_APP_YAML.replace("\n", "\r").encode(),
        FULL_APP_YAML.replace("\n", "\t\n").encode(),
        FULL_APP_YAML.replace("\n", "\r\n").encode("utf-16"),
        FULL_APP_YAML.encode("utf-16-be"),
        f"---\n{FULL_APP_YAML}---\n".encode(),
    ],
    ids=["bom", "crlf", "cr", "trailing tabs", "utf-16", "utf-16 unmarked", "markers"],
)
def test_encodings_line_endings_and_document_markers_do_not_change_the_result(load_yaml, file_bytes):
    assert load_yaml(file_bytes).agents["other"].instructions == "Prix en €: ${price}\nDeux lignes.\n"


@pytest.mark.parametrize(
    ("lines", "error_text"),
    [
        ("instrctions: x", "line 3, agents[0].instrctions: unknown field. The nearest valid ones: instructions"),
        ("name: b", "line 3, agents[0].name: given twice, first on line 2"),
        ("budget:\n  tokens: 5\n  steps: 0", "line 5, agents[0].budget.steps: steps must be a positive"),
        ("budget: {steps: many}", "line 3, agents[0].budget.steps: expected a whole number, found 'many'"),
        ("budget: {steps: yes}", "line 3, agents[0].budget.steps: expected a whole number"),
        ("compaction: sumarise", "line 3, agents[0].compaction: expected one of summarise, drop"),
        ("strategy: pipline", "line 3, agents[0].strategy: there is no strategy 'pipline'; the strategies are: pipe"),
        ("strategy: {name: routr}", "line 3, agents[0].strategy.name: expected one of router"),
        ("strategy:\n  name: router\n  treshold: 1", "line 5, agents[0].strategy.treshold: unknown field"),
        ("strategy: pipeline\nmembers:\n- aa", "line 5, agents[0].members[0]: there is no agent 'aa'"),
        ("model: {price: [1, 2]}", "line 3, agents[0].model: name is missing"),
        ("instructions: ${NOT_SET}", "line 3, agents[0].instructions: the environment variable NOT_SET is not set"),
        ("instructions: Note: this", "line 3: this is not valid YAML"),
        ("instructions: !!python/name:os.getcwd ''", "line 3, agents[0].instructions: YAML tags are not supported"),
        ("output: code:LIMIT", "line 3, agents[0].output: The output of agent 'a'"),
        (
            "instructions: {mcp: run, prompt: p, arguments: {import: code:LIMIT}}",
            "line 3, agents[0].instructions.arguments: this is not a mapping",
        ),
        ("tools: code:refund", "line 3, agents[0].tools: expected a list"),
        ("tools:\n\t- code:refund", "line 4: YAML does not allow a tab"),
        ("tools:\n- code:refnd", "line 4, agents[0].tools[0]: code has no 'refnd'. The nearest names: refund"),
        (
            "tools:\n- cod:refund",
            "line 4, agents[0].tools[0]: there is no module 'cod'. Modules next to this file: code",
        ),
        ("tools:\n- code:LIMIT", "line 4, agents[0].tools[0]: 'code:LIMIT' is not a function"),
        ("tools: [code:refund, code:refund]", "line 3, agents[0].tools: two tools are named 'refund'"),
        ("tools:\n- tool: code:refund\n  efect: read", "line 5, agents[0].tools[0].efect: unknown field"),
        ("tools:\n- tool: code:refund\n  timeout: -1", "line 5, agents[0].tools[0].timeout: '-1' is not valid"),
        ("tools:\n- tool: code:refund\n  approval:", "line 5, agents[0].tools[0].approval: expected true or false"),
        ("tools:\n- tool: code:refund\n  lock: code:needs_more", "line 5, agents[0].tools[0].lock: The lock function"),
        ("tools:\n- tool: code:refund\n  permission:", "line 5, agents[0].tools[0].permission: expected text"),
        ("tools:\n- mcp: run\n  headers: {A: b}", "line 5, agents[0].tools[0].headers: headers are for a URL"),
    ],
)
def test_an_error_gives_the_file_the_line_and_the_field(load_yaml, lines, error_text):
    with pytest.raises(PerdureError) as error_info:
        load_yaml(b"agents:\n- name: a\n" + textwrap.indent(lines, "  ").encode())
    assert f"app.yaml, {error_text}" in str(error_info.value)


@pytest.mark.parametrize(
    ("source", "error_text"),
    [
        (b"# nothing\n", "the file is empty"),
        (b"agent: []", "line 1, agent: unknown field. The nearest valid ones: agents"),
        (b"agents:\n  name: a", "line 2, agents.name: start each agent with '- '"),
        (b"agents:\n- name: a\n- name: a", "line 3, agents[1].name: the agent on line 2 is called 'a' too"),
        (b"agents:\n- name: a b", "line 2, agents[0].name: 'a b' is not valid"),
        (b"agents:\n- name: caf\xe9", "line 2: this is not UTF-8"),
        (b"agents:\n" + "- name: a".encode("utf-16-le"), "line 2: this holds the invisible character"),
        (b"agents:\n\x1a", "line 2: this holds the invisible character"),
        (b"agents:\n" + "- name: a".encode("utf-8-sig"), "line 2: this holds the invisible character"),
        (b"agents: [{name: a}]\n---\nagents: []", "line 3: a second document"),
        (b"```yaml\nagents: []\n```", "line 1: remove the Markdown fence"),
        ("agents:\n- name:\xa0a\n  asks: true".encode(), "line 2: this line contains a no-break space"),
        (b"agents: &a [*a]", "an alias contains itself"),
    ],
)
def test_a_file_of_the_wrong_shape_is_refused(load_yaml, source, error_text):
    with pytest.raises(PerdureError) as error_info:
        load_yaml(source)
    assert error_text in str(error_info.value)


def test_alias_expansion_is_limited_to_the_maximum_value_count(load_yaml, monkeypatch):
    monkeypatch.setattr("perdure.app.loading.yaml_document._MAX_VALUES", 1000)
    lines = ["x-0: &v0 a", *(f"x-{index + 1}: &v{index + 1} [*v{index}, *v{index}]" for index in range(60))]
    with pytest.raises(PerdureError, match="more than 1000 values"):
        load_yaml("\n".join(lines))


def test_an_error_omits_the_value_of_an_environment_variable(load_yaml, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter22")
    for line in ("budget:\n    steps: ${TOKEN}", "tools:\n  - ${TOKEN}", "compaction: ${TOKEN}"):
        with pytest.raises(PerdureError, match=r"\$\{TOKEN\}") as error_info:
            load_yaml(f"agents:\n- name: a\n  {line}")
        assert "hunter22" not in str(error_info.value)


def test_an_error_in_an_imported_module_gives_both_lines(load_yaml, tmp_path):
    (tmp_path / "faulty_tools.py").write_text("\n1 / 0\n")
    with pytest.raises(PerdureError, match=r"app.yaml, line 3.*faulty_tools.py, line 2: ZeroDivisionError"):
        load_yaml("agents:\n- name: a\n  tools: [faulty_tools:f]")


def test_a_randomly_mutated_file_raises_only_perdure_error(load_yaml):
    rng = random.Random(3)
    loaded_count = 0
    values = ["", "~", "[]", "{}", "[[a]]", "{a: b}", "-1", "1e999", ".nan", "*shop", "no", "code:LIMIT", "code:Reply"]
    values += ['"\\ud800"', '"\\0"', "${", "{import: code:LIMIT}", "{import: []}", "[~]", "{name: []}", "9" * 5000]
    for _ in range(300):
        lines = FULL_APP_YAML.encode().splitlines()
        line_index = rng.randrange(len(lines))
        mutation_roll = rng.random()
        if mutation_roll < 0.7:
            lines[line_index] = lines[line_index].partition(b":")[0] + b": " + rng.choice(values).encode()
        elif mutation_roll < 0.8:
            lines.insert(rng.randrange(len(lines)), lines.pop(line_index))
        else:
            byte_index = rng.randrange(len(lines[line_index]))
            lines[line_index] = (
                lines[line_index][:byte_index]
                + bytes([rng.choice(b"\0\t\xff\"'[{&*!|>%@:-?, ")])
                + lines[line_index][byte_index + 1 :]
            )
        try:
            loaded_count += bool(load_yaml(b"\n".join(lines)))
        except PerdureError as error:
            assert "app.yaml, line " in str(error)
    assert 0 < loaded_count < 300


async def test_the_example_runs(start_harness):
    harness = await start_harness(
        EXAMPLE, call("cancel_order", order_id="B2"), call("get_order", order_id="B2"), "Done."
    )
    task = await harness.start("Cancel B2")
    (pending,) = await harness.pending(task)
    await task.respond(pending.id, "approve")
    await task.result()
    assert harness.model.requests[-1].results == ["B2 is cancelled.", "B2 is cancelled."]


async def test_a_server_gives_an_agent_its_instructions_and_tools(load_yaml, start_harness, monkeypatch):
    http_server = await HttpMcpServer().start()
    monkeypatch.setenv("SHOP", http_server.url)
    monkeypatch.setenv("TOKEN", "hunter22")
    app = load_yaml("""
        x-shop: &shop
          mcp: ${SHOP}
          headers: {Authorization: "Bearer ${TOKEN}"}
          include: [refund]
        agents:
          - name: a
            instructions: {<<: *shop, prompt: support, arguments: {customer: Ada}}
            tools: [*shop]
        """)
    try:
        harness = await start_harness(app, call("refund", amount=3), "Done.")
        await harness.run("Go")
    finally:
        await http_server.stop()
    assert "Be kind to Ada." in harness.model.requests[0].text
    assert harness.model.requests[0].tools == ["refund"]
    assert http_server.effects == ["refund 3"]
    assert http_server.headers[-1]["authorization"] == "Bearer hunter22"

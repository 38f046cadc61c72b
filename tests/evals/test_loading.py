import json

import pytest

from perdure import Agent, PerdureError, tool
from perdure.app.app import App
from perdure.core.settings import Settings
from perdure.evals import loading


@tool(name="stock", effect="read")
def count_stock(item: str) -> int:
    """Count an item."""
    return 1


@pytest.fixture
def load_suite(tmp_path):
    async def write_and_load(content, name="cases.yaml"):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return await loading.load_suite(path, [], App([Agent("shop", tools=[count_stock])]), Settings(home=tmp_path))

    return write_and_load


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("  anwser: x", "line 3, .*unknown field. The nearest valid ones: answer"),
        ("  answer:", "line 3, .*answer: this is empty"),
        ("  status: done", "line 3, .*expected one of"),
        ("  agent: shoq", "line 3, .*not in this app. Its agents: shop"),
        ("  tools:\n    - stock\n    - stok", "line 5, .*no tool 'stok'. The nearest: stock"),
        ("  tools:\n    - name: stock\n      arguments:\n        iten: x", "line 6, .*nearest valid ones: item"),
        ("  tools:\n    - arguments: {}", "line 4, .*name is missing"),
        ("  steps: [stok]", "line 3, .*no tool, member or route 'stok'"),
        ("  results: {stok: 1}", "line 3, .*no tool 'stok'"),
        ("  check: nowhere:f", "line 3, .*no module 'nowhere'"),
        ("  check: json:__name__", "line 3, .*not a function"),
        ("  budget: {steps: 0}", "line 3, .*positive whole number"),
        ("  run: task-1", "line 3, .*no database here"),
        ("  name: a", "line 3, .*the case on line 1 has this name too"),
        ("- user: ann", "line 3, .*goal is missing"),
        ("- goal: ' '", "line 3, .*goal is empty"),
        ("- just text", "line 3, .*expected lines of"),
        ("  contains: order #1042 has shipped", "line 3, .*contains: .*would drop '#1042 has shipped'.*in quotes"),
        ("  contains:\n    - #1042", "line 4, .*would drop '#1042'"),
        ("  context:\n    note: see #7", "line 4, .*would drop '#7'"),
        ("  contains: [order #1042, shipped]", "line .*quote text that contains ': ' or ' #'"),
        (" user: ann", "line 3: this is not valid YAML"),
    ],
)
async def test_a_bad_case_in_yaml_is_named_by_its_line(load_suite, content, expected_message):
    with pytest.raises(PerdureError, match=f"cases.yaml, {expected_message}"):
        await load_suite(f"- goal: a\n- goal: b\n{content}\n")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ('{"goal": "b",}', "not valid JSON.*column"),
        ('{"goal": "b", "goal": "c"}', "'goal' is given twice"),
        ('{"goal": ["b"]}', "goal: expected text"),
        ('["b"]', "expected one case"),
        ('{"goal": "b", "tools": [{"name": "stok"}]}', r"tools\[0\]: the agent has no tool"),
    ],
)
async def test_a_bad_case_in_json_lines_is_named_by_its_line(load_suite, content, expected_message):
    with pytest.raises(PerdureError, match=f"cases.jsonl, line 3.*{expected_message}"):
        await load_suite(f'{{"goal": "a"}}\n\n{content}\n', "cases.jsonl")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("# none yet", "there is no case"),
        ("goal: a", "start each case with"),
        ("thresholds: {p50: 3%}", "3s"),
        pytest.param(f"thresholds: {{p50: {'9' * 400}}}", "3s", id="infinite"),
    ],
)
async def test_an_invalid_suite_error_describes_the_format(load_suite, content, expected_message):
    with pytest.raises(PerdureError, match=f"line 1.*{expected_message}"):
        await load_suite(content)


@pytest.mark.parametrize(("encoding", "line_ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
async def test_both_formats_give_the_same_cases_however_they_were_saved(load_suite, encoding, line_ending):
    goal = "Is ${HOME} 咖啡 😀?"
    case = {"goal": goal, "user": "007", "answer": "no", "contains": ["1.50"], "tools": [], "rubric": None}
    case["context"] = {"😀": 1}
    texts = {
        "a.yaml": f"- goal: {goal}\n  user: 007\n  answer: no\n  contains: 1.50\n  tools: []\n"
        f"  context:\n    😀: 1\n- goal: {goal}\n",
        "a.json": json.dumps([case, {"goal": goal}], indent=2),
        "a.JSONL": f"{json.dumps(case)}\n\n{json.dumps({'goal': goal}, ensure_ascii=False)}",
    }
    for name, text in texts.items():
        first_case, second_case = (await load_suite(text.replace("\n", line_ending).encode(encoding), name)).cases
        assert first_case.model_dump(include=set(case)) == case
        assert first_case.name == goal
        assert second_case.name == f"{goal} (2)"
        assert second_case.tools is None


@pytest.mark.parametrize(
    "json_options", [{"indent": "\t"}, {"separators": (",\t", "\t:\t")}, {"indent": "\t", "separators": (",", "\n:")}]
)
async def test_json_is_read_as_json_however_it_is_laid_out(load_suite, json_options):
    cases = [{"goal": 'Order #1042: "a\tb" \x7f\x85 \u2028 c\\', "context": {"n": 1e21, "x": [None, True]}}]
    [case] = (await load_suite(json.dumps(cases, ensure_ascii=False, **json_options), "cases.json")).cases
    assert [case.model_dump(include={"goal", "context"})] == cases


@pytest.mark.parametrize(
    ("third_line", "expected_message"),
    [('{"goal": "b" "user": "c"}', "not valid JSON.*column 15"), ('{"gaol": "b"}', "unknown field")],
)
async def test_a_bad_case_in_json_is_named_by_its_line(load_suite, third_line, expected_message):
    with pytest.raises(PerdureError, match=f"cases.json, line 3.*{expected_message}"):
        await load_suite(f'[\n\t{{"goal": "a"}},\n\t{third_line}\n]', "cases.json")


async def test_a_case_overrides_the_defaults_and_the_file_its_thresholds(load_suite):
    suite = await load_suite(
        "thresholds: {p50: 500ms, p99: off}\ndefaults: {user: ann}\ncases: [{goal: a}, {goal: b, user: wei}]"
    )
    assert [case.user for case in suite.cases] == ["ann", "wei"]
    assert suite.thresholds == {"p50": 0.5, "p99": None}

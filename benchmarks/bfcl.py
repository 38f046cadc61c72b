"""Tool calling on the Berkeley Function Calling Leaderboard: `python benchmarks/bfcl.py DIRECTORY [--limit N]`.

Each case is a task's first model call, made as a worker makes it, on the model of PERDURE_MODEL or the default local
one. Its calls are matched as the leaderboard matches them: the right tools, every needed argument, and only accepted
values. A set without answers expects no call. `accuracy` covers the sets with at most one call a case.
"""

import argparse
import asyncio
import json
import re
import sys
import tempfile
import uuid
from pathlib import Path

from perdure import Agent, PerdureError, logs
from perdure.app.definition import AgentSpec, Definition, ToolSpec
from perdure.core.payloads.steps import ModelCallRequest, PromptMessage
from perdure.core.payloads.task import TaskSettings
from perdure.core.settings import Settings
from perdure.model.attempts import AttemptLog
from perdure.model.call import call_model
from perdure.model.history import TurnContext
from perdure.store.tasks import TaskRecord
from perdure.worker.plugin import PerdurePlugin

JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


def read_json_lines(path):
    """Parse a JSON Lines file."""
    return [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def sanitize_tool_name(name):
    """Replace the characters that a tool name cannot have."""
    return re.sub(r"[^\w-]", "_", name)[:64]


def convert_schema(schema):
    """Convert the data set's schema, which names types as Python does, to JSON Schema."""
    schema = dict(schema, type=JSON_TYPES.get(schema["type"], schema["type"])) if "type" in schema else dict(schema)
    if "properties" in schema:
        schema["properties"] = {
            name: convert_schema(property_schema) for name, property_schema in schema["properties"].items()
        }
    if "items" in schema:
        schema["items"] = convert_schema(schema["items"])
    return schema


def matches_value(value, accepted):
    """Whether `value` equals `accepted` under the leaderboard's normalization."""
    if isinstance(accepted, dict):
        return isinstance(value, dict) and matches_arguments(value, accepted)
    if isinstance(accepted, list):
        return (
            isinstance(value, list)
            and len(value) == len(accepted)
            and all(map(matches_value, value, accepted, strict=True))
        )
    if isinstance(accepted, str) and isinstance(value, str):
        return len({re.sub(r"[ ,./\-_*^]", "", text).lower().replace("'", '"') for text in (value, accepted)}) == 1
    return value == accepted and (type(value) is type(accepted) or (type(value), type(accepted)) == (int, float))


def matches_arguments(arguments, accepted):
    """`accepted` lists the values of each argument, with "" among them if it may be left out."""
    options = {
        name: accepted_values if isinstance(accepted_values, list) else [accepted_values]
        for name, accepted_values in accepted.items()
    }
    return arguments.keys() <= options.keys() and all(
        any(matches_value(arguments[name], value) for value in values) if name in arguments else "" in values
        for name, values in options.items()
    )


def matches_calls(calls, expected, required):
    """Can each call be paired with an expected one, in any order?"""
    if not calls or not expected:
        return not calls and not expected
    (tool, arguments) = calls[0]
    remaining_calls = calls[1:]
    return any(
        sanitize_tool_name(name) == tool
        and isinstance(arguments, dict)
        and required[tool] <= arguments.keys()
        and matches_arguments(arguments, accepted)
        and matches_calls(remaining_calls, expected[:index] + expected[index + 1 :], required)
        for index, expected_call in enumerate(expected)
        for name, accepted in expected_call.items()
    )


async def request_tool_calls(runtime, case):
    """Make the first model call of `case`, and return the tool calls of its reply."""
    tools = {
        sanitize_tool_name(function["name"]): ToolSpec(
            name=sanitize_tool_name(function["name"]),
            description=function["description"],
            parameters=convert_schema(function["parameters"]),
            effect="read",
            version="1.0.0",
        )
        for function in case["function"]
    }
    contents_by_role = {
        role: [message["content"] for message in case["question"][0] if message["role"] == role]
        for role in ("system", "user")
    }
    key = uuid.uuid4().hex
    definition = Definition(agents={"a": AgentSpec(task_settings=TaskSettings(agent="a"), tools=tools)})
    record = TaskRecord(key=key, id=key, root=key, root_id=key, agent="a", definition=definition.key, task_queue="-")
    record.instructions = "\n".join(contents_by_role["system"])
    record.goal = "\n".join(contents_by_role["user"])
    request = ModelCallRequest(task=key, key=key, path="1", prompt_messages=[PromptMessage(prompt="goal")])
    await call_model(AttemptLog(runtime, runtime.register_task(record, definition), request), TurnContext())
    return [(call.tool, call.arguments) for call in (await runtime.transcripts.get_exchange(key)).calls]


async def score_case(runtime, semaphore, case, expected):
    """Return whether the model's calls for `case` match `expected`."""
    async with semaphore:
        calls = await request_tool_calls(runtime, case)
    required = {
        sanitize_tool_name(each["name"]): set(each["parameters"].get("required", ())) for each in case["function"]
    }
    is_correct = matches_calls(calls, expected, required)
    print(case["id"], "correct" if is_correct else "incorrect", json.dumps(calls), file=sys.stderr, flush=True)
    return is_correct


async def measure_accuracy(directory, limit, set_names, concurrency):
    """Score the sets in `directory`, and print the results."""
    files = {re.sub(r"^BFCL_v\d+_", "", path.stem): path for path in sorted(directory.glob("*.json"))}
    if not (files := {name: path for name, path in files.items() if not set_names or name in set_names}):
        raise PerdureError(f"{directory} holds no such sets. Give the directory with the BFCL_*.json files.")
    results_by_set = {}
    single_call_scores = []
    semaphore = asyncio.Semaphore(concurrency)
    with tempfile.TemporaryDirectory() as home:
        settings = Settings.load().model_copy(update={"home": Path(home), "database_url": None})
        async with PerdurePlugin(Agent("a", ""), settings=settings).open_runtime() as runtime:
            for name, path in files.items():
                answers_path = path.parent / "possible_answer" / path.name
                expected_calls = (
                    {entry["id"]: entry["ground_truth"] for entry in read_json_lines(answers_path)}
                    if answers_path.exists()
                    else {}
                )
                cases = [
                    (case, expected_calls[case["id"]] if expected_calls else [])
                    for case in read_json_lines(path)[:limit]
                ]
                scores = await asyncio.gather(*(score_case(runtime, semaphore, *entry) for entry in cases))
                results_by_set[name] = {
                    "cases": len(scores),
                    "correct": sum(scores),
                    "accuracy": compute_accuracy(scores),
                }
                single_call_scores += scores if all(len(entry) < 2 for entry in expected_calls.values()) else []
    print(
        json.dumps(
            {
                "model": settings.model,
                "sets": results_by_set,
                "accuracy": compute_accuracy(single_call_scores or scores),
            }
        )
    )


def compute_accuracy(scores):
    """Return the fraction of `scores` that are true."""
    return round(sum(scores) / len(scores), 4) if scores else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--limit", type=int, help="only the first N cases of each set")
    parser.add_argument("--sets", type=lambda names: names.split(","), help="only these, such as multiple,irrelevance")
    parser.add_argument("--concurrency", type=int, default=1, help="cases at a time, for a hosted model")
    arguments = parser.parse_args()
    if arguments.concurrency < 1 or (arguments.limit is not None and arguments.limit < 1):
        parser.error("--limit and --concurrency take a positive number")
    logs.configure("error")
    try:
        asyncio.run(measure_accuracy(arguments.directory, arguments.limit, arguments.sets, arguments.concurrency))
    except PerdureError as error:
        sys.exit(str(error))

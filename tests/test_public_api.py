"""What programs are written against. Extend the snapshot with `python -m tests.test_public_api`; never shrink it."""

import dataclasses
import inspect
from pathlib import Path

import perdure
import perdure.logs
import perdure.server
import perdure.strategies
import perdure.teams
import perdure.testing
from perdure.app.tool import ToolOptions, ToolOptionsDict
from perdure.cli import create_cli
from perdure.cli.render.json_output import PUBLIC_ACTION_FIELDS
from perdure.client.client import Message
from perdure.client.learning import Experience
from perdure.client.user_deletion import Forgotten
from perdure.core.payloads.contract import Response, Running, UndoReport
from perdure.core.settings import Settings
from perdure.memory.knowledge.loading import LoadReport
from perdure.memory.long_term.records import Hit
from perdure.store.documents import Document, Passage
from perdure.worker.plugin import WORKFLOWS

SNAPSHOT = Path(__file__).with_name("public_api.txt")
# Every method of these is for users. Those of other classes are Perdure's own, but for the few named.
HANDLES = {"Client", "TaskHandle", "Experience", "MemoryStore", "KnowledgeStore", "Harness", "ScriptedModel"}
METHODS = {"Graph.mermaid", "MCP.prompt", *(f"AgentTask.{name}" for name in ("run", "status", "respond", "steer"))}


def format_parameters(function):
    signature = inspect.signature(function)
    displayed_parameters = [
        parameter.replace(
            annotation=parameter.empty, default=parameter.empty if parameter.default is parameter.empty else ...
        )
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return str(signature.replace(parameters=displayed_parameters, return_annotation=signature.empty)).replace(
        "=Ellipsis", "=…"
    )


def describe_object(name, public_object):
    if not inspect.isclass(public_object):
        yield f"{name}{format_parameters(public_object)}" if callable(public_object) else name
        return
    if dataclasses.is_dataclass(public_object):
        yield from (f"{name}.{field.name}{'=' * field.kw_only}" for field in dataclasses.fields(public_object))
    else:
        yield f"{name}{format_parameters(public_object.__init__)}"
    for member, value in inspect.getmembers(public_object, inspect.isroutine):
        if (
            public_object.__name__ in HANDLES and not member.startswith("_")
        ) or f"{public_object.__name__}.{member}" in METHODS:
            yield f"{name}.{member}{format_parameters(value)}"


def describe_commands(group, prefix):
    for name in group:
        if not name.startswith("-"):
            if command := group[name].default_command:
                yield f"{prefix} {name}{format_parameters(command)}"
            yield from describe_commands(group[name], f"{prefix} {name}")


def describe_public_api():
    for module in (perdure, perdure.logs, perdure.server, perdure.strategies, perdure.teams, perdure.testing):
        for name in module.__all__:
            yield from describe_object(f"{module.__name__}.{name}", getattr(module, name))
    for result_type in (
        Response,
        Running,
        UndoReport,
        Message,
        Forgotten,
        Experience,
        Hit,
        Passage,
        Document,
        LoadReport,
    ):
        yield from describe_object(result_type.__name__, result_type)
    yield from (f"action.{name}" for name in PUBLIC_ACTION_FIELDS)
    yield from (f"@tool({name}=)" for name in ToolOptions.model_fields)
    yield from (f"PERDURE_{name.upper()}" for name in Settings.model_fields)
    yield from (f"workflow {workflow_class.__name__}" for workflow_class in WORKFLOWS)
    yield from describe_commands(create_cli(), "perdure")


def test_the_public_api_is_as_recorded():
    assert list(describe_public_api()) == SNAPSHOT.read_text().splitlines()


def test_type_checkers_know_every_tool_option():
    assert set(ToolOptionsDict.__annotations__) == set(ToolOptions.model_fields)


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in describe_public_api()))

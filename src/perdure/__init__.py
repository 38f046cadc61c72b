"""AI agents as Temporal workflows."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perdure.app.agent import Agent as Agent
    from perdure.app.builtin_tools import python_sandbox as python_sandbox
    from perdure.app.builtin_tools import sleep as sleep
    from perdure.app.file import File as File
    from perdure.app.mcp.toolset import MCP as MCP
    from perdure.app.middleware import Middleware as Middleware
    from perdure.app.middleware import ModelMessage as ModelMessage
    from perdure.app.middleware import ModelReply as ModelReply
    from perdure.app.middleware import ModelRequest as ModelRequest
    from perdure.app.middleware import ToolCall as ToolCall
    from perdure.app.model import Model as Model
    from perdure.app.options import Breaker as Breaker
    from perdure.app.options import Grading as Grading
    from perdure.app.options import Knowledge as Knowledge
    from perdure.app.options import Memory as Memory
    from perdure.app.options import Reflection as Reflection
    from perdure.app.results import Deferred as Deferred
    from perdure.app.sandbox import Sandbox as Sandbox
    from perdure.app.skills import Skills as Skills
    from perdure.app.tool import tool as tool
    from perdure.client.client import Client as Client
    from perdure.client.events import Event as Event
    from perdure.client.handle import TaskHandle as TaskHandle
    from perdure.core.errors import Denied as Denied
    from perdure.core.errors import PerdureError as PerdureError
    from perdure.core.errors import TaskFailed as TaskFailed
    from perdure.core.errors import ToolError as ToolError
    from perdure.core.hooks.context import ToolContext as ToolContext
    from perdure.core.masking.masker import Masking as Masking
    from perdure.core.payloads.contract import Approval as Approval
    from perdure.core.payloads.contract import Budget as Budget
    from perdure.core.payloads.contract import Pending as Pending
    from perdure.core.payloads.contract import TaskInput as TaskInput
    from perdure.core.payloads.contract import TaskResult as TaskResult
    from perdure.core.payloads.contract import TaskStatus as TaskStatus
    from perdure.core.payloads.contract import Usage as Usage
    from perdure.memory.knowledge.store import KnowledgeStore as KnowledgeStore
    from perdure.memory.long_term.store import MemoryStore as MemoryStore
    from perdure.worker.plugin import PerdurePlugin as PerdurePlugin
    from perdure.workflows.task import AgentTask as AgentTask

# Each name is imported when first used, which keeps `--help` quick and users' workflow sandboxes light.
_MODULE_BY_NAME = {
    "Agent": "app.agent",
    "AgentTask": "workflows.task",
    "Approval": "core.payloads.contract",
    "Breaker": "app.options",
    "Budget": "core.payloads.contract",
    "Client": "client.client",
    "Deferred": "app.results",
    "Denied": "core.errors",
    "Event": "client.events",
    "File": "app.file",
    "Grading": "app.options",
    "Knowledge": "app.options",
    "KnowledgeStore": "memory.knowledge.store",
    "MCP": "app.mcp.toolset",
    "Masking": "core.masking.masker",
    "Memory": "app.options",
    "MemoryStore": "memory.long_term.store",
    "Middleware": "app.middleware",
    "Model": "app.model",
    "ModelMessage": "app.middleware",
    "ModelReply": "app.middleware",
    "ModelRequest": "app.middleware",
    "Pending": "core.payloads.contract",
    "PerdureError": "core.errors",
    "PerdurePlugin": "worker.plugin",
    "Reflection": "app.options",
    "Sandbox": "app.sandbox",
    "Skills": "app.skills",
    "TaskFailed": "core.errors",
    "TaskHandle": "client.handle",
    "TaskInput": "core.payloads.contract",
    "TaskResult": "core.payloads.contract",
    "TaskStatus": "core.payloads.contract",
    "ToolCall": "app.middleware",
    "ToolContext": "core.hooks.context",
    "ToolError": "core.errors",
    "Usage": "core.payloads.contract",
    "python_sandbox": "app.builtin_tools",
    "sleep": "app.builtin_tools",
    "tool": "app.tool",
}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'perdure' has no attribute {name!r}")
        module = f"perdure.{_MODULE_BY_NAME[name]}"
        if "temporalio.workflow" not in sys.modules:
            return getattr(__import__(module, fromlist=[name]), name)
        with sys.modules["temporalio.workflow"].unsafe.imports_passed_through():
            return getattr(__import__(module, fromlist=[name]), name)

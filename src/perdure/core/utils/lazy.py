"""The only imports that are deferred until first use. Each would slow the start of a command, or may be missing.

Name the module for type checkers too, so that the import contracts see it:

    if TYPE_CHECKING:
        import fastembed
    else:
        fastembed = lazy.import_lazily("fastembed")
"""

from importlib import import_module
from typing import Any

# Why each is slow. The times are for one core of the machine in docs/internals/benchmarks.md.
LAZY_MODULES = {
    "alembic.command": "0.2 s, and needed only when the database is older than the code",
    "alembic.config": "as alembic.command",
    "fastembed": "0.5 s, for ONNX; and it is not installed on Python 3.15",
    "py_rust_stemmers": "quick, but it is not installed on Python 3.15",
    "rattler": "0.1 s, and needed only to install a program",
    "rattler.exceptions": "as rattler",
    "temporalio.testing": "0.05 s, and needed only to install Temporal's CLI",
    "perdure.client.stopped_tasks": "0.3 s, for Temporal's SDK, which commands that only read the ledger seldom need",
    "perdure.services.local_servers.gguf_conversion": "0.3 s, for gguf and NumPy",
    "perdure.app.mcp.schema": "0.06 s, for jsonschema",
    "perdure.app.mcp.session": "0.7 s, for the MCP SDK",
    "perdure.services.providers.bedrock": "0.3 s, for boto3, which only the extra `bedrock` installs",
    "perdure.services.providers.openai_compatible": "0.6 s, for OpenAI's SDK",
    "perdure.services.providers.embeddings": "0.8 s, for Pydantic AI, which a local embedder does not need",
    "perdure.services.search.server_engine": "1.2 s, for Qdrant's client",
    "perdure.server.app": "0.4 s, for FastAPI, which only `dev` and `serve` need",
    "perdure.worker.telemetry.metrics": "0.03 s, for the client of Prometheus",
    "perdure.worker.telemetry.traces": "0.15 s, for OpenTelemetry's SDK and exporters",
    "perdure.worker.lifecycle": "1.5 s, for Pydantic AI, which commands that only send a request do not need",
}


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._lazy_name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(import_module(self._lazy_name), attribute)


def import_lazily(name: str) -> Any:
    """Return a proxy that imports the module `name` when one of its attributes is first read."""
    if name not in LAZY_MODULES:
        raise LookupError(f"{name} is not in lazy.LAZY_MODULES. Import it as usual, or add it with its reason.")
    return _LazyModule(name)

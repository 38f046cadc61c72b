"""What a forked `perdure` has already done when it starts: its slow imports."""

import gc
import importlib

gc.disable()
for name in (
    *("pytest", "alembic.command", "openai.resources", "psycopg", "aiosqlite", "tests.support.processes"),
    *("perdure.worker.lifecycle", "perdure.services.providers.openai_compatible", "perdure.worker.telemetry.metrics"),
    *(f"perdure.cli.commands.{command}" for command in ("run", "chat", "control", "runs", "show", "eval", "serve")),
    "perdure.server.app",
    *(f"sqlalchemy.dialects.{dialect}" for dialect in ("postgresql", "sqlite")),
):
    importlib.import_module(name)
importlib.import_module("genai_prices.data_snapshot").get_snapshot()
gc.freeze()  # or a child's collector would write to every page, and so copy it
gc.enable()

"""`load_app`, which selects the loader for an app's source, and the loader for Python apps."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

from perdure.app.agent import Agent
from perdure.app.app import App
from perdure.app.loading.yaml_app import load_yaml_app
from perdure.app.middleware import Middleware, is_middleware
from perdure.core.errors import PerdureError
from perdure.core.hooks.calling import describe_user_error
from perdure.core.utils.module_loader import add_to_sys_path, import_file


def load_app(source: str | Path | App) -> App:
    """Load an app from the path of a Python or YAML file, or from a module name. An `App` is returned unchanged.

    A Python app consists of the module-level `Agent` objects, and the optional variables `lifespan` and `middleware`.

    Raises:
        PerdureError: If the source does not exist, fails to import, or declares an invalid app.
    """
    if isinstance(source, App):
        return source

    path = Path(source)
    if path.suffix.lower() in (".yaml", ".yml") and path.is_file():
        return load_yaml_app(path.resolve())

    source = str(path.resolve()) if path.is_file() else str(source)
    try:
        module = import_file(path.resolve()) if path.is_file() else _import_module(source)
    except (Exception, SystemExit) as error:
        raise PerdureError(f"Cannot load {source}: {describe_user_error(error)} Correct it, and start again.") from None
    if module is None:
        raise PerdureError(
            f"There is no app {source!r}. Pass the path of a Python or YAML file, or the name of an importable module."
        )
    return _build_app(vars(module), source)


def _import_module(name: str) -> ModuleType | None:
    """Import a module from the working directory or `sys.path`. Return None if there is no such module."""
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        return None
    add_to_sys_path(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):  # the module or its package is missing, rather than a dependency
            return None
        raise


def _build_app(namespace: dict[str, Any], source: str) -> App:
    agents = [value for value in namespace.values() if isinstance(value, Agent)]
    middleware = namespace["middleware"] if is_middleware(namespace.get("middleware")) else None
    app = App(agents, namespace.get("lifespan"), source, namespace.get("__file__"), middleware)
    _reject_unused_middleware(app, namespace)
    return app


def _reject_unused_middleware(app: App, namespace: dict[str, Any]) -> None:
    """Raise if the only middleware is in a misnamed list, such as `middlewares`, whose rules would not be enforced."""
    if app.middleware or any(agent.middleware for agent in app.agents.values()):
        return
    for name, value in namespace.items():
        if isinstance(value, list | tuple) and any(isinstance(item, Middleware) for item in value):
            raise PerdureError(f"{app.source} has middleware in `{name}` that nothing uses. Name it `middleware`.")

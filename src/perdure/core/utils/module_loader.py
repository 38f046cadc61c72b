"""Importing a Python file by its path, as part of its package if it has one."""

import ast
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from perdure.core.errors import PerdureError
from perdure.core.utils.filesystem import read_text
from perdure.core.utils.text import compute_digest

# The prefix of a synthetic name, for a module or package whose own name cannot be used.
_SYNTHETIC_PREFIX = "perdure_app_"


def import_parent_package(path: Path, source: str) -> ModuleType | None:
    """Import the directory of `path` as a package, if it has an `__init__.py` or `source` has a relative import."""
    directories = path.parents[:-1]
    imports = (node for node in ast.walk(ast.parse(source, path)) if isinstance(node, ast.ImportFrom))
    depth = min(max((node.level for node in imports), default=0), len(directories))
    while depth < len(directories) and (directories[depth] / "__init__.py").is_file():
        depth += 1
    if not depth:
        return None
    top_level, *nested_parts = reversed(directories[:depth])
    return importlib.import_module(
        ".".join([_get_importable_name(top_level), *(directory.name for directory in nested_parts)])
    )


def add_to_sys_path(directory: Path) -> None:
    """Append `directory` to `sys.path`. It goes last, so that nothing in it shadows an installed module."""
    if str(directory) not in sys.path:
        sys.path.append(str(directory))


def find_module_spec(name: str) -> ModuleSpec | None:
    """Return the spec of the top-level module `name`, whether or not it has been imported."""
    return getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)


def _get_importable_name(directory: Path) -> str:
    """Return the name of `directory`, or a synthetic one if that contains a dot or belongs to another module."""
    add_to_sys_path(directory.parent)
    spec = None if "." in directory.name else find_module_spec(directory.name)
    if spec and directory in (Path(location).resolve() for location in spec.submodule_search_locations or ()):
        return directory.name
    name = f"{_SYNTHETIC_PREFIX}{compute_digest(str(directory))[:8]}"
    _import_directory(directory, name)
    return name


def _import_directory(directory: Path, name: str) -> None:
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, directory / "__init__.py")
    assert spec and spec.loader
    sys.modules[name] = package = importlib.util.module_from_spec(spec)
    try:
        if (directory / "__init__.py").is_file():
            spec.loader.exec_module(package)
    except BaseException:
        del sys.modules[name]
        raise


def import_under_name(name: str, file: str | None) -> None:
    """Make a module importable under the name that another process gave it, which may have loaded it by its path."""
    if not file:
        return
    path = Path(file)
    top_level, *nested_parts = name.split(".")
    is_package = path.name == "__init__.py"
    if not (nested_parts or is_package):
        # A script must not run as __main__, or it would start its worker again.
        _execute_module(path, ["__perdure_main__", name] if name == "__main__" else [name])
    elif top_level.startswith(_SYNTHETIC_PREFIX):
        _import_directory(path.parents[len(nested_parts) - (not is_package)], top_level)


class _SourceLoader(SourceFileLoader):
    """Also reads UTF-16, which Windows PowerShell writes and Python does not accept."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(read_text(Path(self.path)), self.path, "exec", dont_inherit=True)


def import_file(path: Path) -> ModuleType:
    """Import a file once, as part of its package if it has one."""
    if path.suffix.lower() != ".py":
        raise PerdureError("an app is a .py or .yaml file")
    package = import_parent_package(path, read_text(path))
    stem = path.stem.replace(".", "_")
    if package and stem == "__init__":
        return package
    add_to_sys_path(path.parent)
    # The file's own name lets its neighbours import it, unless that would shadow another module.
    existing_spec = find_module_spec(stem)
    names = [] if existing_spec and existing_spec.origin != str(path) else [stem]
    if package:
        names.insert(0, f"{package.__name__}.{stem}")
    if loaded_module := next((sys.modules[name] for name in names if name in sys.modules), None):
        return loaded_module
    module = _execute_module(path, names or [f"{_SYNTHETIC_PREFIX}{stem}"])
    if package:
        setattr(package, stem, module)
    return module


def _execute_module(path: Path, names: list[str]) -> ModuleType:
    """Run a file as a module that has the first of `names`. It can then be imported by any of them."""
    spec = importlib.util.spec_from_file_location(names[0], path, loader=_SourceLoader(names[0], str(path)))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.update(dict.fromkeys(names, module))
    try:
        spec.loader.exec_module(module)
    except BaseException:
        for name in names:
            del sys.modules[name]
        raise
    return module

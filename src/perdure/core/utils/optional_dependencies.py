"""Checks for the two libraries of memory and knowledge that are not installed on Python 3.15, for lack of a build."""

import platform
from importlib.util import find_spec

from perdure.core.errors import PerdureError

_USE_PYTHON_3_14 = "Install Perdure on Python 3.14, where it is included"


def require_stemmer(feature: str) -> None:
    """Raise `PerdureError` if `py-rust-stemmers` is missing. `feature` is the subject of the message."""
    if find_spec("py_rust_stemmers") is None:
        raise PerdureError(f"{_describe_missing_package(feature, 'py-rust-stemmers')} {_USE_PYTHON_3_14}.")


def require_embedder(embedder: str) -> None:
    """Raise `PerdureError` if `embedder`, the value of `PERDURE_EMBEDDER`, is local and `fastembed` is missing."""
    if embedder.startswith("local:") and find_spec("fastembed") is None:
        raise PerdureError(
            f"{_describe_missing_package(f'The embedder {embedder}', 'fastembed')} {_USE_PYTHON_3_14}, "
            "or set PERDURE_EMBEDDER to PROVIDER:MODEL."
        )


def _describe_missing_package(feature: str, package: str) -> str:
    return f"{feature} needs the package {package}, which is not installed on this Python {platform.python_version()}."

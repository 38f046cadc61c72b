"""The HTTP API and the web pages. `create_app` builds them as an ASGI app."""

from typing import TYPE_CHECKING, Any

from perdure.core.utils import lazy

__all__ = ["create_app"]

if TYPE_CHECKING:
    from perdure.server.app import create_app
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'perdure.server' has no attribute {name!r}")
        return lazy.import_lazily("perdure.server.app").create_app

"""Loading and validation of the templates with which an app overrides Perdure's prompts."""

from collections.abc import Mapping
from pathlib import Path

import jinja2

from perdure.core.errors import PerdureError
from perdure.core.prompts import get_environment
from perdure.core.utils.filesystem import read_text
from perdure.core.utils.text import format_nearest_names


def load_overrides(source: str | Path | Mapping[str, str], app_directory: Path) -> dict[str, str]:
    """Return templates by name, from a mapping or from a directory of NAME.md files relative to `app_directory`.

    Raises:
        PerdureError: A name is not that of a prompt, a template has a syntax error, or the directory has no templates.
    """
    texts = dict(source) if isinstance(source, Mapping) else _read_template_files(app_directory / source)
    builtin_names = [path.stem for path in Path(__file__).parent.glob("*.md")]
    for name, text in texts.items():
        if name not in builtin_names:
            raise PerdureError(
                f"There is no prompt {name!r} to override. The nearest: {format_nearest_names(name, builtin_names, 5)}."
            )
        try:
            get_environment().compile(text)
        except jinja2.TemplateSyntaxError as error:
            raise PerdureError(f"The prompt {name!r}, line {error.lineno}: {error.message} Correct it.") from None
    return texts


def _read_template_files(directory: Path) -> dict[str, str]:
    paths = [path for path in sorted(directory.glob("*")) if path.suffix.lower() == ".md" and path.name[0] != "."]
    if not paths:
        raise PerdureError(
            f"prompts names {directory}, which is not a directory with .md files in it. Correct the path."
        )
    return {path.stem.lower(): read_text(path) for path in paths if path.stem.lower() != "readme"}

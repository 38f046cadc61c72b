"""The `Skills` declaration, and the loader for the Agent Skills format (agentskills.io/specification)."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict

import yaml

from perdure.core.errors import PerdureError
from perdure.core.utils.filesystem import read_text
from perdure.core.utils.text import compute_digest
from perdure.core.utils.validation import validated_dataclass

MAIN_FILE = "SKILL.md"
_MAX_BYTES = 50_000_000
_MAX_DESCRIPTION_CHARS = 1024
_IGNORED_DIRECTORIES = ("__pycache__", "node_modules")

_NAME_PATTERN = re.compile(r"(?=.{1,64}$)[^\W_]+(-[^\W_]+)*")
_FRONT_MATTER_PATTERN = re.compile(r"\s*?^---[ \t]*\n(?P<yaml>.*?)^---[ \t]*$(?P<body>.*)", re.DOTALL | re.MULTILINE)
# A top-level YAML field, including its indented continuation lines.
_FIELD_PATTERN = re.compile(r"^([\w-]+):(?=[ \t\n])(.*\n(?:[ \t].*\n|\n)*)", re.MULTILINE)


@validated_dataclass
class Skills:
    """Agent Skills that the model loads on demand. Put this in an agent's `tools`.

    Args:
        folder: A directory of skills, or the directory of a single skill. A relative path is resolved against the
            directory of the app's file.
    """

    folder: str | Path


class Skill(TypedDict):
    """The content of one skill."""

    description: str
    instructions: str
    files: dict[str, str | None]  # the text of each other file by relative path, or None for a binary file


@dataclass(frozen=True)
class SkillSet:
    """All skills of one agent, by name."""

    skills: dict[str, Skill]

    @cached_property
    def key(self) -> str:
        """The content hash under which a task pins these skills."""
        return compute_digest("skills", self.skills)


def load_skills(sources: Sequence[Skills], base_directory: Path) -> SkillSet | None:
    """Read the skills in `sources`, resolving relative paths against `base_directory`. Return None if there are none.

    Raises:
        PerdureError: If a skill is malformed, two skills have the same name, or the total size exceeds the limit.
    """
    skills: dict[str, Skill] = {}
    total_bytes = 0
    for directory in (path for source in sources for path in _find_skill_directories(base_directory / source.folder)):
        paths = list(_iterate_files(directory))
        total_bytes += sum(path.stat().st_size for path in paths)
        if total_bytes > _MAX_BYTES:
            raise PerdureError(
                f"With {directory}, an agent's skills are over {_MAX_BYTES:,} bytes. Remove large files."
            )

        main_file = directory / MAIN_FILE
        front_matter, instructions = _read_main_file(main_file)
        name = front_matter["name"]
        if name in skills:
            raise PerdureError(f"{main_file}: another skill is called {name!r} too. Rename one.")
        if str(front_matter.get("disable-model-invocation")).lower() == "true":
            continue

        files = {path.relative_to(directory).as_posix(): _try_read_text(path) for path in paths if path != main_file}
        skills[name] = Skill(description=front_matter["description"], instructions=instructions, files=files)
    return SkillSet(skills) if skills else None


def _find_skill_directories(root: Path) -> list[Path]:
    if (root / MAIN_FILE).is_file():
        return [root]

    for path in sorted(root.glob("*/*")):
        if path.name.lower().startswith(MAIN_FILE.lower()) and not (path.parent / MAIN_FILE).is_file():
            raise PerdureError(f"{path} would be ignored. Name it exactly {MAIN_FILE}.")

    directories = sorted(path.parent for path in root.glob(f"[!.]*/{MAIN_FILE}"))
    if not directories:
        raise PerdureError(f"The Skills path {root} holds no {MAIN_FILE} and no NAME/{MAIN_FILE}. Correct the path.")
    return directories


def _iterate_files(directory: Path) -> Iterator[Path]:
    """Yield a skill's files, except hidden files and symbolic links that point outside `directory`."""
    for parent, subdirectory_names, file_names in os.walk(directory):
        subdirectory_names[:] = sorted(
            name for name in subdirectory_names if not name.startswith(".") and name not in _IGNORED_DIRECTORIES
        )
        for name in sorted(file_names):
            path = Path(parent, name)
            if not name.startswith(".") and path.is_file() and path.resolve().is_relative_to(directory.resolve()):
                yield path


def _try_read_text(path: Path) -> str | None:
    try:
        return read_text(path)
    except PerdureError:
        return None


def _read_main_file(path: Path) -> tuple[dict[str, Any], str]:
    """Return the validated front matter and the instructions of a `SKILL.md`."""
    if not path.resolve().is_relative_to(path.parent.resolve()):
        raise PerdureError(f"{path} is a link out of its skill's directory. Link the whole directory instead.")

    text = read_text(path)
    match = _FRONT_MATTER_PATTERN.match(text)
    if not match:
        raise PerdureError(f"{path} has no front matter. Begin it with name: and description:, between lines of ---.")

    # The leading newlines make YAML errors report line numbers of the file.
    padding = "\n" * text.count("\n", 0, match.start("yaml"))
    try:
        front_matter = _parse_front_matter(padding + match["yaml"])
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        remedy = "Write each field as `name: value` with plain spaces, and indent continuation lines."
        raise PerdureError(f"{path}: {cause} {remedy}") from None
    return _validate_front_matter(front_matter, path), match["body"].strip()


def _validate_front_matter(front_matter: Any, path: Path) -> dict[str, Any]:
    """Return a copy of `front_matter` with a valid `name` and `description`, whose whitespace is collapsed."""
    fields = dict(front_matter) if isinstance(front_matter, dict) else {}
    for field_name in ("name", "description"):
        value = fields.get(field_name)
        if not (isinstance(value, str) and value.strip()):
            raise PerdureError(f"{path} has no {field_name} in its front matter. Add a line `{field_name}: text`.")
        fields[field_name] = " ".join(value.split())

    name = fields["name"]
    if not _NAME_PATTERN.fullmatch(name):
        raise PerdureError(f"{path}: {name!r} is not a skill's name. Use 1 to 64 letters, digits and hyphens.")
    if len(fields["description"]) > _MAX_DESCRIPTION_CHARS:
        raise PerdureError(f"{path}: the description is over {_MAX_DESCRIPTION_CHARS} characters. Shorten it.")
    return fields


def _parse_front_matter(text: str) -> Any:
    """Parse YAML, but read a value as a string if it is invalid only because it lacks quotes.

    Other agent frameworks accept `description: Use when: …`, so many published skills are written that way.
    """
    with suppress(yaml.YAMLError):
        fields = yaml.load(text, yaml.BaseLoader)
        has_mapping_description = isinstance(fields, dict) and isinstance(fields.get("description"), dict)
        if not has_mapping_description:
            return fields
    return yaml.load(_FIELD_PATTERN.sub(_quote_invalid_value, text), yaml.BaseLoader)


def _quote_invalid_value(field_match: re.Match[str]) -> str:
    name, value = field_match.groups()
    with suppress(yaml.YAMLError):
        fields = yaml.load(field_match[0], yaml.BaseLoader)
        if not (name == "description" and isinstance(fields[name], dict)):
            return field_match[0]
    escaped_value = " ".join(value.split()).replace("'", "''")
    return f"{name}: '{escaped_value}'" + "\n" * value.count("\n")  # preserves the line numbers in later errors

"""Parsing of a YAML or JSON file into `YamlValue` nodes, which know their line number and field path.

Scalars remain strings until the type of their field is known. `yaml_types.py` converts them.
"""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from perdure.core.errors import PerdureError
from perdure.core.utils.filesystem import read_text
from perdure.core.utils.text import format_nearest_names, make_preview, replace_surrogates

_MAX_VALUES = 100_000  # a few nested aliases can expand to billions of values
_MAX_QUOTED_CHARS = 60
_NULL_LITERALS = ("", "~", "null", "Null", "NULL")
_SUPPORTED_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map")}

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\})?")
_NUMBER = re.compile(
    r"[-+]?(0|[1-9][0-9]{0,30})|(?P<float>[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[1-9][0-9]*(?=[eE]))([eE][-+]?[0-9]{1,2})?)"
)
_TRAILING_TABS = re.compile(r"(?m)(?<![ \t]) *\t[ \t]*$")
_NO_BREAK_SPACE_AS_SYNTAX = re.compile(r" *(- )?([\w-]+:|-)?\xa0")
_JSON_STRING_OR_TAB = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:)?|\t')

# Comments that look like part of the preceding value: `#support`, `#1042` or `# 1042`, but not `# a remark`.
_HASHTAG = r"#+[^\s#].*"
_SUSPECT_COMMENT_ON_SAME_LINE = re.compile(rf"[ \t]+({_HASHTAG})| (# \d.*)")
_SUSPECT_COMMENT_ON_NEXT_LINE = re.compile(rf" *\n(?P<indent> *)(?P<comment>{_HASHTAG})")


class YamlError(PerdureError):
    """An error whose message already includes its file and line, so callers must not add a location."""


@dataclass(frozen=True)
class YamlValue:
    """A node of a YAML document.

    Attributes:
        file: The file that contains the node.
        line: The 1-based line number.
        field: The path from the root, such as `agents[0].tools`.
        content: The raw text of a scalar, the items of a list, or the fields of a mapping.
        is_quoted: Whether a scalar is in quotes or in block style.
        expand_variables: Whether `${NAME}` is replaced with an environment variable.
        suspect_comment: A comment that the author probably meant as part of this scalar.
    """

    file: Path
    line: int
    field: str
    content: str | list[YamlValue] | dict[str, YamlValue]
    is_quoted: bool = False
    expand_variables: bool = True
    suspect_comment: str = ""

    @property
    def is_empty(self) -> bool:
        """Whether the value is omitted, or is an unquoted null."""
        return not self.is_quoted and self.content in _NULL_LITERALS

    @property
    def display_text(self) -> str:
        """The value for an error message. Variables are not expanded, because they may contain secrets."""
        if isinstance(self.content, str):
            return "nothing" if self.is_empty else repr(make_preview(self.content, _MAX_QUOTED_CHARS))
        return "a list" if isinstance(self.content, list) else "a mapping"

    @property
    def text(self) -> str:
        """The scalar as free text, with variables expanded. Raises `YamlError` if a comment may have truncated it."""
        if self.suspect_comment:
            raise self.create_comment_error()
        return self.token

    @property
    def token(self) -> str:
        """The scalar as a number, a literal or an import path. These never contain `#`, so any comment is allowed."""
        if not isinstance(self.content, str) or self.is_empty:
            raise self.create_error(f"expected text, found {self.display_text}")
        return _VARIABLE.sub(self._expand_variable, self.content) if self.expand_variables else self.content

    def create_error(self, message: str) -> YamlError:
        """Return an error that prefixes `message` with this node's file, line and field."""
        field_suffix = f", {make_preview(self.field)}" if self.field else ""
        return YamlError(f"{self.file}, line {self.line}{field_suffix}: {message.rstrip('.')}.")

    def create_comment_error(self) -> YamlError:
        """Return the error that reports `suspect_comment`."""
        comment = make_preview(self.suspect_comment, _MAX_QUOTED_CHARS)
        return self.create_error(
            f"YAML reads the # as the start of a comment, and would drop {comment!r}. "
            "Put the whole text in quotes. If it is a comment, write two spaces before the # and one after it"
        )

    def get_items(self) -> list[YamlValue]:
        """Return the items of a list. Raises `YamlError` for any other node."""
        if not isinstance(self.content, list):
            remedy = "Write [a, b], or start each line with '- '"
            raise self.create_error(f"expected a list, found {self.display_text}. {remedy}")
        return self.content

    def get_fields(self, allowed_names: Iterable[str] | None = None) -> dict[str, YamlValue]:
        """Return the fields of a mapping. Raises `YamlError` for any other node, or a field not in `allowed_names`."""
        if not isinstance(self.content, dict):
            raise self.create_error(f"expected lines of 'field: value', found {self.display_text}")
        valid_names = list(self.content if allowed_names is None else allowed_names)
        for name, value in self.content.items():
            if name not in valid_names:
                suggestions = format_nearest_names(name, valid_names, 5)
                raise value.create_error(f"unknown field. The nearest valid ones: {suggestions}")
        return self.content

    def find_scalar(self, text: str) -> YamlValue | None:
        """Return the first scalar at any depth whose raw text equals `text`, or None."""
        if isinstance(self.content, str):
            return self if self.content == text else None
        children = self.content.values() if isinstance(self.content, dict) else self.content
        return next(filter(None, (child.find_scalar(text) for child in children)), None)

    def exclude_fields(self, *names: str) -> YamlValue:
        """Return a copy of this mapping without the fields in `names`."""
        return replace(self, content={name: value for name, value in self.get_fields().items() if name not in names})

    def to_json(self) -> Any:
        """Convert a value that has no declared type. As in YAML 1.2, `no` is a string, and so is `007`."""
        if isinstance(self.content, list):
            return [item.to_json() for item in self.content]
        if isinstance(self.content, dict):
            return {name: value.to_json() for name, value in self.content.items()}
        if self.is_empty:
            return None

        if not self.is_quoted:
            token = self.token
            if token.lower() in ("true", "false"):
                return token.lower() == "true"
            if number_match := _NUMBER.fullmatch(token):
                return float(token) if number_match["float"] else int(token)
        return self.text

    def _expand_variable(self, match: re.Match[str]) -> str:
        if match[0] == "$${":
            return "${"
        name, default = match.groups()
        if not name:
            raise self.create_error("write a variable as ${NAME} or ${NAME:-default}, and a literal ${ as $${")
        value = os.environ.get(name)
        if not value and default is None:
            remedy = f"Set it, or write ${{{name}:-default}}"
            raise self.create_error(f"the environment variable {name} is not set. {remedy}")
        return value or default


def read_yaml(path: Path, *, expand_variables: bool = True) -> YamlValue:
    """Parse a YAML or JSON file, and return its root node.

    Raises:
        PerdureError: If the file cannot be read or parsed.
    """
    # PyYAML rejects a tab at the end of a line, where the author cannot see it.
    text = _TRAILING_TABS.sub("", read_text(path))
    json_error = None
    try:
        text = _convert_json_to_yaml(text)
    except (ValueError, RecursionError) as error:
        json_error = error

    try:
        return _parse_document(path, text, expand_variables)
    except yaml.MarkedYAMLError as error:
        if path.suffix.lower() == ".json" and isinstance(json_error, json.JSONDecodeError):
            raise _create_json_syntax_error(path, json_error) from None
        raise _create_yaml_syntax_error(path, text, error) from None
    except yaml.reader.ReaderError as error:
        line_number = text.count("\n", 0, error.position) + 1
        raise _create_line_error(path, line_number, f"remove the control character {text[error.position]!r}") from None
    except ValueError, OverflowError:
        raise _create_line_error(path, 1, "the file contains an invalid \\U escape or directive") from None
    except RecursionError:
        raise _create_line_error(path, 1, "the file is nested too deeply, or an alias contains itself") from None


def _parse_document(path: Path, text: str, expand_variables: bool) -> YamlValue:
    documents = [document for document in yaml.compose_all(text, yaml.BaseLoader) if document.value != ""]
    if not documents:
        return YamlValue(path, 1, "", "")
    if len(documents) > 1:
        message = "a second document begins. Remove the '---' before it"
        raise _create_line_error(path, _get_line_number(documents[1]), message)
    return _NodeConverter(path, text, expand_variables).convert_node(documents[0], "", _get_line_number(documents[0]))


def _get_line_number(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _create_line_error(path: Path, line_number: int, message: str) -> YamlError:
    return YamlValue(path, line_number, "", "").create_error(message)


def _create_json_syntax_error(path: Path, error: json.JSONDecodeError) -> YamlError:
    cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    remedy = "Check its commas and quotes, and remove any comment"
    return _create_line_error(path, error.lineno, f"this is not valid JSON: {cause}. {remedy}")


def _create_yaml_syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> YamlError:
    """Explain a syntax error, with a specific remedy for the common mistakes."""
    mark = error.problem_mark or error.context_mark
    error_line = mark.line + 1 if mark else 1
    if "'\\t'" in str(error.problem):
        return _create_line_error(path, error_line, "YAML does not allow a tab here. Use spaces")
    if "'`'" in str(error.problem):
        return _create_line_error(path, error_line, "remove the Markdown fence, or quote text that starts with `")
    for line_number, line in enumerate(text.split("\n")[:error_line], 1):
        if _NO_BREAK_SPACE_AS_SYNTAX.match(line):
            message = "this line contains a no-break space, as pasted text often does. Replace it with a plain space"
            return _create_line_error(path, line_number, message)

    context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    remedy = "Check the indentation, and quote text that contains ': ' or ' #', or ${…} inside brackets"
    return _create_line_error(path, error_line, f"this is not valid YAML: {error.problem}{context}. {remedy}")


def _convert_json_to_yaml(text: str) -> str:
    """Rewrite JSON so that PyYAML reads the same values on the same lines. Raises `ValueError` if it is not JSON.

    PyYAML rejects tabs between values, and rejects or changes some characters that a JSON string can contain.
    """
    json.loads(text, strict=False)

    def rewrite_token(match: re.Match[str]) -> str:
        string_literal, colon = match.groups()
        if not string_literal:
            return " "  # a tab
        ascii_literal = json.dumps(json.loads(string_literal, strict=False))
        return ascii_literal + (":" if colon else "") + "\n" * match[0].count("\n")

    return _JSON_STRING_OR_TAB.sub(rewrite_token, text)


class _NodeConverter:
    """Converts PyYAML's nodes to `YamlValue` nodes, expanding aliases and merge keys."""

    def __init__(self, file: Path, text: str, expand_variables: bool) -> None:
        self._file = file
        self._text = text
        self._expand_variables = expand_variables
        self._value_count = 0

    def convert_node(self, node: yaml.Node, field: str, line: int, parent: yaml.Node | None = None) -> YamlValue:
        """Convert `node`. `parent` is its key in a mapping, or the list that contains it."""
        location = YamlValue(self._file, line, field, "", expand_variables=self._expand_variables)
        self._value_count += 1
        if self._value_count > _MAX_VALUES:
            raise location.create_error(f"the file has more than {_MAX_VALUES} values after its aliases are expanded")
        if node.tag not in _SUPPORTED_TAGS:
            raise location.create_error("YAML tags are not supported. Quote text that starts with '!'")

        if isinstance(node, yaml.ScalarNode):
            return self._convert_scalar(node, location, parent)
        if isinstance(node, yaml.SequenceNode):
            items = [
                self.convert_node(item, f"{field}[{index}]", _get_line_number(item), node)
                for index, item in enumerate(node.value)
            ]
            return replace(location, content=items)
        return replace(location, content=self._convert_fields(node, location))

    def _convert_scalar(self, node: yaml.ScalarNode, location: YamlValue, parent: yaml.Node | None) -> YamlValue:
        is_quoted = bool(node.style)
        suspect_comment = self._find_suspect_comment(node, parent) if parent and not is_quoted else ""
        # JSON escapes an emoji as a surrogate pair, which PyYAML does not join.
        text = replace_surrogates(node.value)
        value = replace(location, content=text, is_quoted=is_quoted, suspect_comment=suspect_comment)
        if suspect_comment and not text:  # as in `channel: #support`
            raise value.create_comment_error()
        return value

    def _convert_fields(self, node: yaml.Node, location: YamlValue) -> dict[str, YamlValue]:
        fields: dict[str, YamlValue] = {}
        for key_node, value_node in node.value:
            line = _get_line_number(key_node)
            if not isinstance(key_node, yaml.ScalarNode):
                message = "a field's name must be text. Quote text that starts with { or ["
                raise replace(location, line=line).create_error(message)

            name = replace_surrogates(key_node.value)
            field_path = location.field if name == "<<" else f"{location.field}.{name}".lstrip(".")
            value = self.convert_node(value_node, field_path, line, key_node)
            if name in fields:
                raise value.create_error(f"given twice, first on line {fields[name].line}. Keep one")
            fields[name] = value

        if merge_value := fields.pop("<<", None):
            merge_sources = merge_value.content if isinstance(merge_value.content, list) else [merge_value]
            for source in merge_sources:
                fields = source.get_fields() | fields
        return fields

    def _find_suspect_comment(self, node: yaml.ScalarNode, parent: yaml.Node) -> str:
        """Return a comment that looks like part of this scalar: after it, after its key, or indented below it."""
        search_offsets = [node.end_mark.index]
        if isinstance(parent, yaml.ScalarNode):
            search_offsets.append(parent.end_mark.index + len(":"))
        for offset in search_offsets:
            if match := _SUSPECT_COMMENT_ON_SAME_LINE.match(self._text, offset):
                return match[1] or match[2]

        match = _SUSPECT_COMMENT_ON_NEXT_LINE.match(self._text, node.end_mark.index)
        if match and node.value and len(match["indent"]) > parent.start_mark.column:
            return match["comment"]
        return ""

"""An Office Open XML or OpenDocument file: a ZIP archive of XML parts, which are edited before the conversion."""

import io
import posixpath
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import unquote

from lxml import etree

from perdure.services.documents.results import (
    UnreadableFileError,
    build_parse_error,
)

MAX_UNPACKED_BYTES = 200_000_000

type Element = etree._Element


@dataclass(frozen=True)
class Relationship:
    """A reference from one part of an Office Open XML package to another."""

    type: str  # the last segment of its URI, such as "image"
    target: str  # a part's name


class Package:
    """The parts of an archive in memory. Each XML part is parsed on first access."""

    def __init__(self, data: bytes) -> None:
        self.damaged_parts: list[str] = []
        self._roots: dict[str, Element | None] = {}
        self._entries: dict[str, bytes] = {}
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                    raise UnreadableFileError(f"unpacks to more than {MAX_UNPACKED_BYTES // 10**6} MB", "split it")
                for entry in archive.infolist():
                    with archive.open(entry) as stream:
                        self._entries[entry.filename] = stream.read(entry.file_size)  # never more than it declares
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise build_parse_error("Office file", error) from None

    def get_bytes(self, name: str) -> bytes:
        """Return a part's original bytes, or empty bytes if it is missing."""
        return self._entries.get(name, b"")

    def get_root(self, name: str) -> Element | None:
        """Return a part's root element, whose changes `build_archive` includes, or None if it is unreadable."""
        if name not in self._roots and name in self._entries:
            try:
                self._roots[name] = etree.fromstring(self._entries[name], etree.XMLParser(resolve_entities=False))
            except etree.XMLSyntaxError:
                self._roots[name] = None
                self.damaged_parts.append(name)
        return self._roots.get(name)

    def set_root(self, name: str, root: Element) -> None:
        """Add or replace the XML part `name`."""
        self._entries[name] = b""
        self._roots[name] = root

    def get_relationships(self, name: str) -> dict[str, Relationship]:
        """Return a part's relationships by id. The name "" stands for the package itself."""
        directory, file_name = posixpath.split(name)
        root = self.get_root(posixpath.join(directory, "_rels", f"{file_name}.rels"))
        if root is None:
            return {}
        return {
            element.get("Id", ""): Relationship(
                element.get("Type", "").rpartition("/")[2],
                posixpath.normpath(posixpath.join(directory, unquote(element.get("Target", "")))).lstrip("/"),
            )
            for element in root.iter("{*}Relationship")
        }

    def list_related_parts(self, name: str, *relationship_types: str) -> list[tuple[str, Element]]:
        """Return the name and the root element of each readable part that `name` has one of these relationships to."""
        relationships = self.get_relationships(name).values()
        targets = dict.fromkeys(
            relationship.target for relationship in relationships if relationship.type in relationship_types
        )
        roots = {target: self.get_root(target) for target in targets}
        return [(target, root) for target, root in roots.items() if root is not None]

    def build_archive(self) -> bytes:
        """Return an uncompressed archive that has the current state of every part."""
        output = io.BytesIO()
        with zipfile.ZipFile(output, "w") as archive:
            for name, data in self._entries.items():
                root = self._roots.get(name)
                archive.writestr(name, data if root is None else etree.tostring(root, encoding="utf-8"))
        return output.getvalue()


def get_local_name(element: Element) -> str:
    """Return the tag of `element` without its namespace, or "" for a comment or a processing instruction."""
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def get_attribute(element: Element | None, local_name: str) -> str | None:
    """Return the value of the attribute `local_name` in any namespace."""
    if element is None:
        return None
    for name, value in element.items():
        if str(name).rpartition("}")[2] == local_name:
            return str(value)
    return None


def get_integer(element: Element | None, local_name: str, default: int = 0) -> int:
    """Return the value of an attribute as an integer, or `default` if it is missing or not a decimal number."""
    value = get_attribute(element, local_name) or ""
    return int(value) if value.isdecimal() else default


def replace_element(element: Element, replacements: Iterable[Element] = (), text: str = "") -> None:
    """Replace `element` with `text` and then `replacements`. The tail text of `element` is kept."""
    parent = element.getparent()
    if parent is None:
        return
    tail = element.tail or ""
    element.tail = None
    _append_text_before(parent, element, text)
    for replacement in list(replacements):
        element.addprevious(replacement)
    _append_text_before(parent, element, tail)
    parent.remove(element)


def _append_text_before(parent: Element, element: Element, text: str) -> None:
    if not text:
        return
    previous_sibling = element.getprevious()
    if previous_sibling is None:
        parent.text = (parent.text or "") + text
    else:
        previous_sibling.tail = (previous_sibling.tail or "") + text

"""Compares anydoc's paragraphs with the text runs in the source file, so that no text is dropped silently."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

# Converters differ in their spaces, hyphens and control characters.
_NOT_COMPARED = re.compile(r"[\s\x00-\x1f\xad\u200b-\u200f\ufeff\u2011-]")


@dataclass(frozen=True)
class SourceText:
    """A visible paragraph or cell of the source file."""

    stored_text: str  # the text that anydoc is expected to extract
    location: str = ""  # its slide or sheet
    visible_text: str | None = None  # the displayed text, if it differs from `stored_text`


@dataclass(frozen=True)
class Chart:
    """A chart, with the text that replaces it if anydoc does not extract it."""

    description: str
    values: tuple[str, ...]  # anydoc has extracted the chart if its output has all of these
    location: str = ""


@dataclass
class PreparedDocument:
    """A preprocessed file for anydoc, with the content that preprocessing found in it."""

    data: bytes
    texts: list[SourceText] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    margin_lines: list[str] = field(default_factory=list)  # the lines of headers, footers and slide masters
    sheet_names: list[str] = field(default_factory=list)  # of the visible sheets
    equation_count: int = 0
    omissions: list[str] = field(default_factory=list)


class LossCheck:
    """Matches anydoc's output paragraphs to source texts, and reports the source texts that remain."""

    def __init__(self, texts: Iterable[SourceText]) -> None:
        self._unmatched_sources: dict[str, deque[tuple[int, SourceText]]] = defaultdict(deque)
        self._unmatched_output: list[str] = []
        for index, text in enumerate(texts):
            self._unmatched_sources[_build_key(text.stored_text)].append((index, text))

    def match_paragraph(self, text: str) -> SourceText | None:
        """Record one of anydoc's paragraphs, and return the next source text that equals it."""
        key = _build_key(text)
        sources = self._unmatched_sources.get(key)
        if key and sources:
            return sources.popleft()[1]
        self._unmatched_output.append(key)
        return None

    def list_lost_texts(self, charts: Iterable[Chart]) -> list[tuple[str, str]]:
        """Return the location and the text of each paragraph and chart that anydoc dropped, in source order."""
        output = "".join(self._unmatched_output)  # a converter may split or join paragraphs
        lost_texts = []
        for _, source in sorted(entry for entries in self._unmatched_sources.values() for entry in entries):
            if source.visible_text is not None:
                lost_texts.append((source.location, source.visible_text))
            elif _build_key(source.stored_text) not in output:
                lost_texts.append((source.location, source.stored_text))
        output_keys = {"", *self._unmatched_output}
        for chart in charts:
            if not chart.values or not output_keys.issuperset(map(_build_key, chart.values)):
                lost_texts.append((chart.location, chart.description))
        return [(location, text.strip()) for location, text in lost_texts if text.strip()]


def _build_key(text: str) -> str:
    return _NOT_COMPARED.sub("", text)

"""Office Open XML features that .docx, .xlsx and .pptx share: properties, DrawingML text, charts and related parts."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest

from perdure.services.documents import symbols
from perdure.services.documents.office.loss_check import Chart, PreparedDocument, SourceText
from perdure.services.documents.office.package import Element, Package, get_attribute, get_local_name, replace_element
from perdure.services.documents.office.runs import Position, RunFormat, format_run
from perdure.services.documents.results import (
    HIDDEN_TEXT,
)

PICTURES = "pictures"
EMBEDDED_OBJECTS = "embedded objects"
POSITIONS = {"superscript": Position.SUPERSCRIPT, "subscript": Position.SUBSCRIPT}

_FALSE_VALUES = (None, "0", "false", "off", "none")
_MAX_CHART_POINTS = 200
_OMITTED_RELATIONSHIPS = {
    "image": PICTURES,
    **dict.fromkeys(("oleObject", "package"), EMBEDDED_OBJECTS),
    **dict.fromkeys(("audio", "media", "video"), "audio or video"),
    "aFChunk": "an embedded document",
    "control": "ActiveX controls",
    "subDocument": "a linked document",
}
# These have no visible content, or are handled by the module for their format. Any other type is an omission.
_KNOWN_RELATIONSHIPS = frozenset(
    """
    calcChain chart chartEx chartsheet comments commentsExtended commentsExtensible commentsIds connections ctrlProp
    customProperty customXml diagramColors diagramData diagramDrawing diagramLayout diagramQuickStyle drawing endnotes
    fontTable footer footnotes glossaryDocument hdphoto header hyperlink keyMapCustomizations namedSheetView notesSlide
    numbering people pivotTable printerSettings queryTable settings slide slideLayout styles stylesWithEffects table
    tableSingleCells tags theme themeOverride threadedComment vbaProject vmlDrawing webSettings documenttasks
    intelligence classificationlabels
    """.split()  # noqa: SIM905
)


def get_property(properties: Element | None, name: str) -> str | None:
    """Return the `val` of a child of `properties`. A child without `val` has the value "1"."""
    child = properties.find(f"{{*}}{name}") if properties is not None else None
    return None if child is None else get_attribute(child, "val") or "1"


def is_true(value: str | None) -> bool:
    """Return whether `value` is a true OOXML boolean. A missing value is false."""
    return value not in _FALSE_VALUES


def resolve_alternatives(root: Element) -> None:
    """Keep one version of content that is stored for several versions of Office: the first that has text."""
    for alternatives in reversed(list(root.iter("{*}AlternateContent"))):
        text_versions = [version for version in alternatives if next(version.iter("{*}t"), None) is not None]
        selected_version = next(iter(text_versions or alternatives), None)
        replace_element(alternatives, () if selected_version is None else selected_version)


def list_paragraphs(root: Element) -> list[str]:
    """Return the text of each paragraph, without that of its equations and of the paragraphs nested in it."""
    texts: dict[Element | None, list[str]] = defaultdict(list)
    for text in root.iter("{*}t"):
        if text.text and "/math}" not in str(text.tag):
            texts[next(text.iterancestors("{*}p"), None)].append(text.text)
    return ["".join(pieces) for pieces in texts.values()]


def count_equations(root: Element) -> int:
    """Return the number of non-empty equations under `root`."""
    return sum(any(text.text for text in equation.iter("{*}t")) for equation in root.iter("{*}oMath"))


def edit_drawing_text(root: Element, omissions: list[str]) -> None:
    """Remove the hidden shapes under `root`, and replace the text of its DrawingML runs with the displayed text."""
    for properties in list(root.iter("{*}cNvPr")):
        ancestors = list(properties.iterancestors())
        if is_true(properties.get("hidden")) and len(ancestors) > 1:
            shape = ancestors[1]
            if list_paragraphs(shape):
                omissions.append(HIDDEN_TEXT)
            replace_element(shape)

    for run in root.iter("{*}r"):
        run_properties = run.find("{*}rPr")
        text = run.find("{*}t")
        if run_properties is None or text is None or not text.text:
            continue
        symbol_font = get_attribute(run_properties.find("{*}sym"), "typeface")
        if symbol_font:  # it applies only to the characters in the private use area
            text.text = "".join(
                symbols.map_symbol(character, symbol_font) if symbols.is_private_symbol(character) else character
                for character in text.text
            )
        position = Position.from_offset(float(run_properties.get("baseline", "0").rstrip("%")))
        font = get_attribute(run_properties.find("{*}latin"), "typeface")
        text.text = format_run(text.text, RunFormat(font, position), omissions)


def inspect_related_parts(package: Package, name: str, location: str, document: PreparedDocument) -> None:
    """Add the charts and the SmartArt of the part `name` to `document`, and report other related parts as omissions."""
    for relationship in package.get_relationships(name).values():
        if relationship.type not in _KNOWN_RELATIONSHIPS:
            unknown_name = f"content of the type {relationship.type!r}"
            document.omissions.append(_OMITTED_RELATIONSHIPS.get(relationship.type, unknown_name))
    for _, comments in package.list_related_parts(name, "comments", "threadedComment"):
        if "".join(comments.itertext()).strip():
            document.omissions.append("comments")
    for _, diagram in package.list_related_parts(name, "diagramData"):
        edit_drawing_text(diagram, document.omissions)
        document.texts += [SourceText(text, location) for text in list_paragraphs(diagram)]
    for chart_name, chart in package.list_related_parts(name, "chart", "chartEx"):
        document.charts.append(_read_chart(chart, location))
        for _, shapes in package.list_related_parts(chart_name, "chartUserShapes"):
            document.texts += [SourceText(text, location) for text in list_paragraphs(shapes)]


def _read_chart(chart: Element, location: str) -> Chart:
    titles = list_paragraphs(chart) + [value.text or "" for value in chart.iterfind(".//{*}title//{*}v")]
    lines = [f"Chart: {'; '.join(titles)}".removesuffix(": ")]
    values = list(titles)
    for series in chart.iter("{*}ser", "{*}data"):
        name = " ".join(_iterate_points(series, "tx")) or "Series"
        categories = list(_iterate_points(series, "cat", "xVal", "strDim"))
        numbers = list(_iterate_points(series, "val", "yVal", "numDim"))
        points = [" = ".join(filter(None, point)) for point in zip_longest(categories, numbers)]
        if len(points) > _MAX_CHART_POINTS:
            points[_MAX_CHART_POINTS:] = [f"{len(points) - _MAX_CHART_POINTS} more points are left out"]
        cell_ranges = [formula.text or "" for formula in series.iter("{*}f")]
        lines.append(f"{name}: {'; '.join(points or cell_ranges)}")
        values += [*categories, *numbers]
    return Chart("\n".join(lines), tuple(values), location)


def _iterate_points(series: Element, *dimension_names: str) -> Iterator[str]:
    """Yield the cached values of one dimension of `series`, with "" for a point that has none."""
    values: dict[int, list[str]] = defaultdict(list)
    for dimension in (child for child in series if get_local_name(child) in dimension_names):
        for point in list(dimension.iter("{*}pt")) or dimension.findall("{*}v"):
            values[int(point.get("idx", "0"))].append("".join(point.itertext()).strip())
    yield from (" ".join(values[index]) for index in range(max(values, default=-1) + 1))

"""Evaluates the CSS properties that change the meaning of text, such as its visibility, position and font."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import cssselect
import tinycss2  # type: ignore[import-untyped]
from lxml import html

_PROPERTIES = (
    *("display", "visibility", "text-decoration", "text-decoration-line", "vertical-align", "font-family"),
    *("list-style", "list-style-type"),
)
_INLINE_SPECIFICITY = (1 << 30, 0, 0)  # higher than that of any selector
_UNCONDITIONAL_MEDIA = ("", "all", "screen", "only screen")
_GROUPING_AT_RULES = ("media", "layer", "supports")
_TAGS_BY_VERTICAL_ALIGN = {"super": "sup", "sub": "sub"}

type Style = dict[str, str]  # values by property name
type _Specificity = tuple[int, int, int]


class _Declaration(NamedTuple):
    name: str
    value: str
    is_important: bool


def compute_styles(root: html.HtmlElement) -> dict[html.HtmlElement, Style]:
    """Apply the cascade to the page's `<style>` elements and `style` attributes. Inheritance is not applied."""
    matches: dict[html.HtmlElement, list[tuple[_Specificity, _Declaration]]] = defaultdict(list)
    for elements, specificity, declarations in _iterate_matches(root):
        for element in elements:
            matches[element] += [(specificity, declaration) for declaration in declarations]

    styles = {}
    for element, candidates in matches.items():
        # The sort is stable, so the last of several declarations with equal precedence wins.
        candidates.sort(key=lambda candidate: (candidate[1].is_important, candidate[0]))
        styles[element] = {declaration.name: declaration.value for _, declaration in candidates}
    return styles


def parse_inline_style(attribute_value: str) -> Style:
    """Return the relevant properties of a `style` attribute."""
    return {declaration.name: declaration.value for declaration in _parse_declarations(attribute_value)}


def is_hidden_by_style(style: Style) -> bool:
    """Return whether `display` or `visibility` hides an element."""
    return style.get("display") == "none" or style.get("visibility") in ("hidden", "collapse")


def get_equivalent_tag(style: Style) -> str | None:
    """Return the HTML tag (`s`, `sup` or `sub`) that has the same effect as `style`, if there is one."""
    if "line-through" in style.get("text-decoration-line", style.get("text-decoration", "")):
        return "s"
    return _TAGS_BY_VERTICAL_ALIGN.get(style.get("vertical-align", ""))


def _iterate_matches(
    root: html.HtmlElement,
) -> Iterator[tuple[list[html.HtmlElement], _Specificity, list[_Declaration]]]:
    """Yield the matching elements, the specificity and the declarations of each selector and `style` attribute."""
    for stylesheet in root.iter("style"):
        rules = tinycss2.parse_stylesheet(stylesheet.text or "", skip_comments=True, skip_whitespace=True)
        for selector_list, declarations in _iterate_rules(rules, stylesheet.get("media", "")):
            with suppress(cssselect.SelectorError):
                for selector in cssselect.parse(selector_list):
                    if not selector.pseudo_element:
                        xpath = cssselect.HTMLTranslator().selector_to_xpath(selector)
                        yield root.xpath(xpath), selector.specificity(), declarations

    for element in root.cssselect("[style]"):
        yield [element], _INLINE_SPECIFICITY, _parse_declarations(element.get("style", ""))


def _iterate_rules(rules: Iterable[Any], media_query: str) -> Iterator[tuple[str, list[_Declaration]]]:
    """Yield the selector list and the declarations of each rule that applies on a screen.

    A rule under a conditional `media_query` can make text visible but cannot hide it, because other screens show it.
    """
    media_query = media_query.strip().lower()
    if media_query.startswith("print"):
        return

    is_conditional = media_query not in _UNCONDITIONAL_MEDIA
    for rule in rules:
        if rule.type == "qualified-rule":
            declarations = [
                declaration
                for declaration in _parse_declarations(rule.content)
                if not (is_conditional and is_hidden_by_style({declaration.name: declaration.value}))
            ]
            if declarations:
                yield tinycss2.serialize(rule.prelude), declarations
        elif rule.type == "at-rule" and rule.lower_at_keyword in _GROUPING_AT_RULES and rule.content:
            nested_query = tinycss2.serialize(rule.prelude) if rule.lower_at_keyword == "media" else ""
            nested_rules = tinycss2.parse_rule_list(rule.content)
            yield from _iterate_rules(nested_rules, media_query if is_conditional else nested_query)


def _parse_declarations(block: Any) -> list[_Declaration]:
    return [
        _Declaration(node.lower_name, tinycss2.serialize(node.value).strip().lower(), node.important)
        for node in tinycss2.parse_blocks_contents(block)
        if node.type == "declaration" and node.lower_name in _PROPERTIES
    ]

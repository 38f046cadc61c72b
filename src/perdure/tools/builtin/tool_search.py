"""Keyword search over an agent's tools, and the `find_tools` tool, for agents that have more than `max_tools`.

The search makes no model call, and is deterministic.
"""

import math
import re
from collections.abc import Sequence

from cachetools import LRUCache

from perdure.app.definition import ToolSpec
from perdure.app.tool import tool
from perdure.core.errors import ToolError
from perdure.core.hooks.context import ToolContext
from perdure.core.prompts import render_prompt
from perdure.core.utils.text import format_nearest_names, make_preview
from perdure.runtime.task import RunningTask
from perdure.services.search.shard import KeywordIndex
from perdure.store.exchange import Exchange
from perdure.tools.builtin.base import BuiltinToolDeps, ask_person, mark_builtin

_MAX_OFFERED_MATCHES = 8  # of one search
_MAX_LISTED_OTHER_MATCHES = 30
_MAX_DESCRIPTION_CHARS = 120
_REQUIRED_MATCH_COUNT = 3  # a turn keeps the previous selection if that contains this many of its best matches
_MAX_QUERY_CHARS = 4000
_NAME_WEIGHT = 3
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")


@tool(effect="read")
@mark_builtin
async def find_tools(ctx: ToolContext, words: str = "", group: str = "") -> str:
    """Find more tools. Use it when none of your tools fits; you can then call those that it finds.

    Args:
        words: What the tool should do, or its name.
        group: Only tools of this group.
    """
    deps: BuiltinToolDeps = ctx.deps
    index = ToolIndex.for_task(deps.task)
    if group and group not in index.groups:
        raise ToolError(f"There is no group {group!r}. The groups are: {format_nearest_names(group, index.groups)}.")

    best_names, other_names = index.find_matches(words, group)
    if not best_names:
        raise ToolError("No tool matches. Try other words" + (", or a group alone." if index.groups else "."))

    specs = deps.task.permitted_tools
    lines = [f"{name}: {make_preview(specs[name].description, _MAX_DESCRIPTION_CHARS)}" for name in best_names]
    listed_names = other_names[:_MAX_LISTED_OTHER_MATCHES]
    return render_prompt("found", lines=lines, others=listed_names, more=len(other_names) - len(listed_names))


class ToolIndex:
    """A BM25 index of the tools that a task has permission for. It selects at most `limit` of them."""

    _cache: LRUCache[tuple[str, str, frozenset[str]], ToolIndex] = LRUCache(100)

    def __init__(self, tools: Sequence[ToolSpec], limit: int) -> None:
        self.groups = sorted({spec.group for spec in tools if spec.group})
        self._max_tools = limit
        self._group_by_name = {spec.name: spec.group for spec in tools}
        self._keyword_index = KeywordIndex([_split_camel_case(_build_search_text(spec)) for spec in tools])

    @classmethod
    def for_task(cls, task: RunningTask) -> ToolIndex:
        """Return the cached index for the task's definition, agent and permissions."""
        cache_key = (task.record.definition, task.record.agent, frozenset(task.record.permissions))
        if cache_key not in cls._cache:
            # `ask_person` is always offered, in addition to the selected tools.
            specs = [spec for spec in task.permitted_tools.values() if spec.name != ask_person.name]
            cls._cache[cache_key] = cls(specs, task.spec.max_tools)
        return cls._cache[cache_key]

    def find_matches(self, words: str, group: str) -> tuple[list[str], list[str]]:
        """Return the names of the best matches, which the model is then offered, and the names of the other matches."""
        ranked_names = self._rank_tools(words)
        if group:
            ranked_names = self._list_group_members(group, ranked_names)
        offered_count = min(_MAX_OFFERED_MATCHES, self._max_tools)
        return ranked_names[:offered_count], ranked_names[offered_count:]

    def select_tools(self, turns: Sequence[tuple[str, Sequence[Exchange]]]) -> set[str]:
        """Select the tools to offer in the last of `turns`, each of which is a goal and its exchanges.

        The tools that the model found or called most recently have priority over those that match the goal. A new
        selection invalidates the provider's prompt cache, so a turn keeps the previous turn's selection if that
        contains its best matches.
        """
        selected_names: list[str] = []
        used_names: list[str] = []
        for goal, exchanges in turns:
            ranked_names = self._rank_tools(goal)
            required_names = ranked_names[: min(_REQUIRED_MATCH_COUNT, self._max_tools)]
            if not set(required_names) <= set(selected_names):
                # A task needs related tools that its goal does not mention, so add the group of the best match.
                best_group = self._group_by_name[ranked_names[0]]
                group_names = self._list_group_members(best_group, ranked_names) if best_group else []
                best_names = ranked_names[: self._max_tools // 2]
                selected_names = [*best_names, *used_names, *group_names, *ranked_names, *selected_names]

            names_used_in_turn = self._list_used_tools(exchanges)
            used_names = [*names_used_in_turn, *used_names]
            selected_names = list(dict.fromkeys([*names_used_in_turn, *selected_names]))[: self._max_tools]
        return set(selected_names)

    def _list_group_members(self, group: str, ranked_names: list[str]) -> list[str]:
        """List the tools of `group`, starting with those in `ranked_names`."""
        all_names = dict.fromkeys([*ranked_names, *self._group_by_name])
        return [name for name in all_names if self._group_by_name[name] == group]

    def _list_used_tools(self, exchanges: Sequence[Exchange]) -> list[str]:
        """List the tools that the model found or called, the most recent first."""
        used_names: list[str] = []
        for exchange in reversed(exchanges):
            for call in exchange.calls:
                if call.tool == find_tools.name and isinstance(call.arguments, dict):
                    words = str(call.arguments.get("words") or "")
                    group = str(call.arguments.get("group") or "")
                    best_names, _ = self.find_matches(words, group)
                    used_names += best_names
                elif call.tool in self._group_by_name:
                    used_names.append(call.tool)
        return used_names

    def _rank_tools(self, query: str) -> list[str]:
        """List the names of the matching tools, the best first. A query that is a tool's name ranks that tool first."""
        query = query[:_MAX_QUERY_CHARS]
        names = list(self._group_by_name)
        scores_by_index = self._keyword_index.score_texts(_split_camel_case(query))
        scores = {names[index]: score for index, score in scores_by_index.items()}
        if query.strip() in self._group_by_name:
            scores[query.strip()] = math.inf
        return sorted(scores, key=lambda name: (-round(scores[name], 4), name))


def _build_search_text(spec: ToolSpec) -> str:
    weighted_name = [spec.name] * _NAME_WEIGHT
    return " ".join([*weighted_name, spec.group or "", spec.description, *spec.parameters.get("properties", ())])


def _split_camel_case(text: str) -> str:
    return _CAMEL_CASE_BOUNDARY.sub(" ", text)

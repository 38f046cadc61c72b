"""Retrieves passages for a task, provides the tool `search_knowledge`, and adds citations to the answer."""

from perdure.app.agent import Agent
from perdure.app.options import Knowledge
from perdure.app.tool import AnyTool, tool
from perdure.core.errors import PerdureError, QuotaExhaustedError, ToolError
from perdure.core.hooks.context import ToolContext
from perdure.core.logging import log_notice
from perdure.core.prompts import render_prompt
from perdure.core.utils.text import make_preview, split_sentences
from perdure.memory.knowledge.store import KnowledgeStore
from perdure.runtime.observer import RetrievedItem
from perdure.runtime.retrieval import (
    Quote,
    build_search_query,
    list_shown_quotes,
    record_background_quotes,
    record_result_quotes,
)
from perdure.runtime.runtime import Runtime
from perdure.runtime.task import RunningTask
from perdure.services.search.embedding import SEARCH_TIMEOUT_SECONDS
from perdure.services.search.keywords import extract_terms
from perdure.tools.builtin.base import BuiltinToolDeps, mark_builtin

_MAX_PASSAGES = 5
_MAX_CITATION_CHARS = 300


def get_knowledge_tools(agent: Agent) -> list[AnyTool]:
    """Return the search tool if `agent` has knowledge with `tools=True`, or else an empty list."""
    return [search_knowledge] if isinstance(agent.knowledge, Knowledge) and agent.knowledge.tools else []


@tool(effect="read", timeout=SEARCH_TIMEOUT_SECONDS)
@mark_builtin
async def search_knowledge(ctx: ToolContext, query: str) -> str:
    """Search the documents. Use it when the passages that you have do not answer the question."""
    deps: BuiltinToolDeps = ctx.deps
    options = deps.task.spec.knowledge or Knowledge()
    try:
        quotes = await _search_passages(deps.runtime, deps.task, query, options, options.tokens or Knowledge().tokens)
    except PerdureError as error:
        raise ToolError(str(error)) from None
    record_result_quotes(deps.call, quotes)
    return _render_passages(quotes) or "No passage matches. Try other words, or say that the documents do not tell."


async def retrieve_passages(runtime: Runtime, task: RunningTask, options: Knowledge) -> str:
    """Return the prompt text with the passages that precede the goal, and log a warning for each empty collection."""
    store = KnowledgeStore(await runtime.get_search_partitions())
    for collection in await store.empty(options.collections, tenant=task.record.tenant):
        message = (
            f"{collection!r} has no documents. Load them with: perdure knowledge add PATH --collection {collection}"
        )
        log_notice("a knowledge collection is empty", task_id=task.record.id, error=message)
    if not options.tokens:
        return ""

    query = await build_search_query(runtime, task)
    try:
        quotes = await _search_passages(runtime, task, query, options, options.tokens)
    except QuotaExhaustedError:  # the first model call will exceed the quota too, and end the task as exhausted
        return ""
    record_background_quotes(task, "knowledge", quotes)
    return _render_passages(quotes)


async def append_sources(runtime: Runtime, task: RunningTask, answer: str) -> str:
    """Return `answer` with a list of its sources, unless the model already cited a passage.

    A passage is a source if it contains most terms of one of the answer's sentences, including one that is not in the
    goal.
    """
    quotes = await list_shown_quotes(runtime, task, "knowledge", "search_knowledge")
    if not quotes or any(quote.source in answer for quote in quotes):
        return answer

    passages = [(quote.source, set(extract_terms(quote.text))) for quote in quotes]
    goal_terms = set(extract_terms(task.record.goal))
    citations = []
    for sentence in split_sentences(answer):
        sentence_terms = set(extract_terms(sentence))
        citation, passage_terms = max(passages, key=lambda passage: len(passage[1] & sentence_terms))
        shared_terms = sentence_terms & passage_terms
        if shared_terms - goal_terms and len(shared_terms) > len(sentence_terms) / 2:
            citations.append(citation)

    if not citations:
        return answer
    return render_prompt("sources", answer=answer, sources=list(dict.fromkeys(citations)))


async def _search_passages(
    runtime: Runtime, task: RunningTask, query: str, options: Knowledge, max_tokens: int
) -> list[Quote]:
    """Return the relevant passages as masked quotes, and report the retrieval to telemetry."""
    with runtime.telemetry.observe_retrieval(task, "knowledge", query) as retrieval:
        store = KnowledgeStore(await runtime.get_search_partitions())
        passages = await store.search(
            query, collections=options.collections, tenant=task.record.tenant, limit=_MAX_PASSAGES, tokens=max_tokens
        )
        retrieval.items = [RetrievedItem(passage.citation, passage.similarity, passage.text) for passage in passages]

    query_terms = set(extract_terms(query))
    quotes = [
        Quote(make_preview(passage.citation, _MAX_CITATION_CHARS), task.masker.mask_text(passage.text))
        for passage in passages
        # An exact code or name is relevant even if its embedding is not similar.
        if passage.similarity >= options.min_similarity or _contains_all_terms(passage.text, query_terms)
    ]
    await runtime.placeholder_store.save_placeholders(task.masker, task.record)
    return quotes


def _contains_all_terms(text: str, terms: set[str]) -> bool:
    return bool(terms) and terms <= set(extract_terms(text))


def _render_passages(quotes: list[Quote]) -> str:
    if not quotes:
        return ""
    return render_prompt("passages", passages=[(quote.source, quote.text) for quote in quotes])

"""Hybrid search in one partition: retrieves candidates by vector and by keyword, and fuses their scores.

A session is a sequence of memories in one conversation with no long gap. A memory's neighbours are those written just
before and after it in its session. The section "Ranking" of docs/reference/memory-store.md describes the formula.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import pairwise
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from perdure.core.utils.clock import get_utc_now
from perdure.core.utils.text import count_bytes
from perdure.services.search import keywords, points
from perdure.services.search.index import Condition, Match, PartitionIndex, Query, SparseVector, match_any, match_ids
from perdure.services.search.points import DEFAULT_IMPORTANCE, RankingFeatures, to_microseconds
from perdure.store.memories import MemoryFilter

Scores = NDArray[np.float64]

POOL_SIZE = 200  # how many candidates the dense query and the sparse query each retrieve
_MAX_POOL_SIZE = 100_000  # whatever the search's limit
_SEED_COUNT = 30  # how many of the top candidates have their neighbours retrieved
_MAX_TERM_GROUPS = 12  # a query with more terms than this is scored in groups of terms
_MID_SENTENCE_WORD = re.compile(r"(?<=[^.!?\s] )\w+")

# The weight of a neighbour, by its offset in the order of writing.
NEIGHBOUR_WEIGHTS = {-2: 0.5, -1: 1.0, 1: 1.0, 2: 0.5}
# These were tuned with benchmarks/locomo.py, which also measures how well they generalise.
WEIGHTS = {
    "neighbour_term": 0.7,  # the fraction that a memory gets of a neighbour's score for one query term
    "neighbour": 0.5,  # the fraction that it gets of its best neighbour's total score
    "session": 0.3,  # the fraction that it gets of the best score in its session
    "subject": 4.0,  # the bonus, in standard deviations, if it begins with a name from the query
}
# A smaller standard deviation is noise, which standardisation would amplify.
_MIN_COSINE_DEVIATION = 0.03
_MIN_KEYWORD_DEVIATION = 0.1  # as a fraction of the best keyword score
_IMPORTANCE_BOOST = 0.04  # the fraction of the score that one point of importance adds
_RECENCY_BOOST = 0.03  # the fraction that a new memory gains
_RECENCY_HALF_AGE = timedelta(days=30)  # the age at which that gain is halved
_BASE_SCORE = 3  # keeps scores positive, so that the boosts also order the weakest matches
_MAX_SESSION_GAP = timedelta(minutes=30)
_MICROSECOND = timedelta(microseconds=1)
_NO_NEIGHBOUR = -1


@dataclass(frozen=True)
class SearchRequest:
    """A search of one partition. If `text` is None, entries are ranked by cosine similarity to `vector` alone."""

    text: str | None
    vector: list[float]
    memory_filter: MemoryFilter | None
    limit: int
    salt: str


@dataclass
class Candidate:
    """An entry that the index returned, with the inputs of its rank score."""

    id: str
    similarity: float
    is_subject: bool = False  # the entry begins with a name from the query
    features: RankingFeatures = field(default_factory=RankingFeatures)
    keyword_scores: dict[int, float] = field(default_factory=dict)  # BM25 scores, by the index of the term group


def search_index(request: SearchRequest, index: PartitionIndex) -> list[tuple[Candidate, float]]:
    """Return the best `request.limit` candidates in `index` with their scores, best first. This blocks."""
    conditions = list(points.build_conditions(request.memory_filter, request.salt)) if request.memory_filter else []
    if request.text is None:
        [matches] = index.run_queries(Query(request.vector, conditions, min(request.limit, _MAX_POOL_SIZE)))
        return [(Candidate(match.id, match.score), match.score) for match in matches]

    pool = _CandidatePool(index, request, request.text, conditions)
    pool.retrieve_matches()

    top_candidates = [candidate for candidate, _ in rank_candidates(pool.candidates)[:_SEED_COUNT]]
    seed_positions = [candidate.features.position for candidate in top_candidates if candidate.features.position]
    if seed_positions:
        pool.retrieve_neighbours(seed_positions)
        pool.score_term_groups()
    return rank_candidates(pool.candidates)[: request.limit]


class _CandidatePool:
    """Collects the candidates of one hybrid search."""

    def __init__(self, index: PartitionIndex, request: SearchRequest, text: str, conditions: list[Condition]) -> None:
        self._index = index
        self._conditions = conditions
        self._size = max(POOL_SIZE, min(request.limit, _MAX_POOL_SIZE))
        self._dense_vector = request.vector
        self._sparse_vector = keywords.embed_query(text, request.salt)
        self._name_hashes = {keywords.hash_term(request.salt, term) for term in _extract_name_terms(text)}
        self._candidates_by_id: dict[str, Candidate] = {}
        self._has_every_entry = False

    @property
    def candidates(self) -> list[Candidate]:
        return list(self._candidates_by_id.values())

    def retrieve_matches(self) -> None:
        """Add the best dense and sparse matches, each with its cosine and its keyword score for the whole query."""
        queries = [Query(self._dense_vector, self._conditions, self._size)]
        if self._sparse_vector.indices:
            queries.append(Query(self._sparse_vector, self._conditions, self._size, with_payload=False))
        dense_matches, *sparse_results = self._index.run_queries(*queries)
        self._add_candidates(dense_matches)
        self._has_every_entry = len(dense_matches) < self._size

        keyword_scores = {match.id: match.score for matches in sparse_results for match in matches}
        if keyword_only_ids := list(keyword_scores.keys() - self._candidates_by_id.keys()):
            self._retrieve_dense_matches([match_ids(keyword_only_ids)], len(keyword_only_ids))
        self._set_keyword_scores(0, keyword_scores)

    def retrieve_neighbours(self, seed_positions: Sequence[int]) -> None:
        """Add the memories that were written just before and after those at `seed_positions`."""
        if self._has_every_entry:
            return
        positions = {position + offset for position in seed_positions for offset in NEIGHBOUR_WEIGHTS}
        self._retrieve_dense_matches([*self._conditions, match_any("position", sorted(positions))], len(positions))

    def score_term_groups(self) -> None:
        """Replace each candidate's total keyword score with one score for each query term or group of terms.

        A question and its answer often match different terms of the query, which their totals do not show.
        """
        term_ids, term_weights = self._sparse_vector
        if not term_ids:
            return
        group_vectors = [
            SparseVector(term_ids[start::_MAX_TERM_GROUPS], term_weights[start::_MAX_TERM_GROUPS])
            for start in range(min(len(term_ids), _MAX_TERM_GROUPS))
        ]
        conditions = [match_ids(list(self._candidates_by_id))]
        candidate_count = len(self._candidates_by_id)
        queries = [Query(vector, conditions, candidate_count, with_payload=False) for vector in group_vectors]
        for group_index, matches in enumerate(self._index.run_queries(*queries)):
            self._set_keyword_scores(group_index, {match.id: match.score for match in matches})

    def _retrieve_dense_matches(self, conditions: list[Condition], limit: int) -> None:
        [matches] = self._index.run_queries(Query(self._dense_vector, conditions, limit))
        self._add_candidates(matches)

    def _add_candidates(self, dense_matches: list[Match]) -> None:
        for entry_id, cosine, payload in dense_matches:
            if entry_id not in self._candidates_by_id:
                is_subject = payload.get("subject") in self._name_hashes
                features = points.parse_ranking_features(payload)
                self._candidates_by_id[entry_id] = Candidate(entry_id, cosine, is_subject, features)

    def _set_keyword_scores(self, group_index: int, scores_by_id: dict[str, float]) -> None:
        for candidate in self._candidates_by_id.values():
            candidate.keyword_scores[group_index] = scores_by_id.get(candidate.id, 0)


def _extract_name_terms(text: str) -> list[str]:
    """Return the terms of the capitalised words that do not begin a sentence."""
    names = [word for word in _MID_SENTENCE_WORD.findall(text) if word[0].isupper()]
    return keywords.extract_terms(" ".join(names))


def rank_candidates(candidates: Sequence[Candidate]) -> list[tuple[Candidate, float]]:
    """Return the candidates with their fused scores, best first. Ties are broken by similarity, then by id."""
    if not candidates:
        return []
    features = [candidate.features for candidate in candidates]
    session_ids = _assign_session_ids(features)
    neighbour_indexes = _find_neighbour_indexes(features, session_ids)

    relevance = _compute_relevance(candidates, neighbour_indexes)
    session_maximums = np.zeros(len(candidates))
    np.maximum.at(session_maximums, session_ids, relevance)
    context_scores = (
        relevance
        + WEIGHTS["neighbour"] * _get_best_neighbour_scores(relevance, neighbour_indexes)
        + WEIGHTS["session"] * session_maximums[session_ids]
    )

    subject_bonuses = WEIGHTS["subject"] * np.array([candidate.is_subject for candidate in candidates])
    scores = (_BASE_SCORE + context_scores + subject_bonuses) * _compute_boost_factors(features)
    return sorted(zip(candidates, scores.tolist(), strict=True), key=_get_sort_key)


def _get_sort_key(scored_candidate: tuple[Candidate, float]) -> tuple[float, float, str]:
    candidate, score = scored_candidate
    return -score, -candidate.similarity, candidate.id


def _compute_relevance(candidates: Sequence[Candidate], neighbour_indexes: dict[int, list[int]]) -> Scores:
    """Return the sum of each candidate's standardised cosine and standardised keyword score."""
    group_indexes = range(max(1, *(len(candidate.keyword_scores) for candidate in candidates)))
    term_scores = np.array(
        [[candidate.keyword_scores.get(index, 0.0) for index in group_indexes] for candidate in candidates]
    )
    neighbour_term_scores = WEIGHTS["neighbour_term"] * _get_best_neighbour_scores(term_scores, neighbour_indexes)
    keyword_scores = np.maximum(term_scores, neighbour_term_scores).sum(axis=1)
    similarities = np.array([candidate.similarity for candidate in candidates])

    dense_relevance = _standardise_scores(similarities, _MIN_COSINE_DEVIATION)
    sparse_relevance = _standardise_scores(keyword_scores, _MIN_KEYWORD_DEVIATION * keyword_scores.max())
    return dense_relevance + sparse_relevance


def _standardise_scores(scores: Scores, min_deviation: float) -> Scores:
    """Return each score's distance above the lowest of the top `POOL_SIZE` scores, in their standard deviations."""
    top_scores = np.sort(scores)[-POOL_SIZE:]
    return np.maximum(scores - float(top_scores[0]), 0) / max(float(top_scores.std()), min_deviation, 1e-9)


def _get_best_neighbour_scores(scores: Scores, neighbour_indexes: dict[int, list[int]]) -> Scores:
    """Return, for each row of `scores`, the maximum of its neighbours' weighted rows."""
    padded_scores = np.concatenate([scores, np.zeros_like(scores[:1])])  # `_NO_NEIGHBOUR` selects this zero row
    weighted_scores = [
        NEIGHBOUR_WEIGHTS[offset] * padded_scores[indexes] for offset, indexes in neighbour_indexes.items()
    ]
    best_scores: Scores = np.max(weighted_scores, axis=0)
    return best_scores


def _assign_session_ids(candidate_features: Sequence[RankingFeatures]) -> NDArray[np.int64]:
    """Return each candidate's session id, which is the index of the session's earliest candidate."""
    session_ids = np.arange(len(candidate_features))
    timeline = sorted(
        (features.conversation, features.timestamp, index)
        for index, features in enumerate(candidate_features)
        if features.position
    )
    max_gap_microseconds = _MAX_SESSION_GAP / _MICROSECOND
    for (conversation, timestamp, index), (next_conversation, next_timestamp, next_index) in pairwise(timeline):
        if conversation == next_conversation and next_timestamp - timestamp <= max_gap_microseconds:
            session_ids[next_index] = session_ids[index]
    return session_ids


def _find_neighbour_indexes(
    candidate_features: Sequence[RankingFeatures], session_ids: NDArray[np.int64]
) -> dict[int, list[int]]:
    """Map each offset to the index of every candidate's neighbour at that offset, or to `_NO_NEIGHBOUR`."""
    positions = [features.position for features in candidate_features]
    locations = list(zip(session_ids.tolist(), positions, strict=True))
    indexes_by_location = {location: index for index, location in enumerate(locations)}
    return {
        offset: [
            indexes_by_location.get((session_id, position + offset), _NO_NEIGHBOUR)
            for session_id, position in locations
        ]
        for offset in NEIGHBOUR_WEIGHTS
    }


def _compute_boost_factors(candidate_features: Sequence[RankingFeatures]) -> Scores:
    """Return the factor by which importance and recency multiply each candidate's score."""
    current_timestamp = to_microseconds(get_utc_now())
    ages = np.array([max(0, current_timestamp - features.timestamp) for features in candidate_features])
    relative_ages = ages / (_RECENCY_HALF_AGE / _MICROSECOND)
    importance_offsets = np.array([features.importance - DEFAULT_IMPORTANCE for features in candidate_features])
    factors: Scores = 1 + _IMPORTANCE_BOOST * importance_offsets + _RECENCY_BOOST / (1 + relative_ages)
    return factors


class _HasText(Protocol):
    @property
    def text(self) -> str: ...


def select_within_tokens[T: _HasText](max_tokens: int | None, entries: Iterable[T]) -> list[T]:
    """Select entries in order while they fit in `max_tokens`, at a conservative three bytes a token.

    An entry that does not fit is skipped, never truncated. None means no limit.
    """
    if max_tokens is None:
        return list(entries)
    selected_entries = []
    remaining_tokens = max_tokens
    for entry in entries:
        token_count = count_bytes(entry.text) // 3 + 1
        if token_count <= remaining_tokens:
            selected_entries.append(entry)
            remaining_tokens -= token_count
    return selected_entries

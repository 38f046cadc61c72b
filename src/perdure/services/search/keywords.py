"""Tokenisation and BM25 sparse vectors.

Terms are stemmed words or, in scripts that have no spaces, single characters and bigrams. Qdrant applies the inverse
document frequency at query time.
"""

import hashlib
import re
import unicodedata
from functools import cache, lru_cache
from typing import TYPE_CHECKING

import qdrant_edge as edge

from perdure.core.utils import lazy
from perdure.core.utils.optional_dependencies import require_stemmer
from perdure.services.search.index import SparseVector

if TYPE_CHECKING:
    import py_rust_stemmers  # type: ignore[import-untyped]
else:
    py_rust_stemmers = lazy.import_lazily("py_rust_stemmers")

_LENGTH_PENALTY = 0.4  # BM25's parameter b, at its usual value for short texts
# The code points of Thai, kana, Chinese characters and Hangul.
_UNSPACED_RANGES = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0002ffff"
_TOKEN_PATTERN = re.compile(rf"([{_UNSPACED_RANGES}]+)|((?:[^\W_{_UNSPACED_RANGES}]|[\u0900-\u0963\u0966-\u0dff])+)")
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED_RANGES}]")
_ACCENTS = re.compile("[\u0300-\u036f]")
_STOP_WORDS = re.compile(
    "a|about|an|and|are|as|at|be|been|but|by|can|could|did|do|does|for|from|had|has|have|he|her|him|his|how|i|if|in|into"
    "|is|it|its|me|my|of|on|or|our|s|she|so|t|that|the|their|them|they|this|to|was|we|were|what|when|where|which|who"
    "|whom|why|will|with|would|you|your"
)


def tokenize(text: str) -> list[str]:
    """Return the unstemmed tokens of `text`, case-folded and without accents or stop words."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text)))
    tokens: list[str] = []
    for unspaced_text, word in _TOKEN_PATTERN.findall(text.casefold()):
        if unspaced_text:
            bigrams = [unspaced_text[index : index + 2] for index in range(len(unspaced_text) - 1)]
            tokens += [*unspaced_text, *bigrams]
        elif not _STOP_WORDS.fullmatch(word):
            tokens.append(word)
    return tokens


def extract_terms(text: str) -> list[str]:
    """Return the stemmed tokens of `text`, in order and with duplicates."""
    return [_stem_word(token) for token in tokenize(text)]


@lru_cache(100_000)
def hash_term(salt: str, term: str) -> str:
    """Return the keyed hash that represents a term or a label in an index. It cannot be guessed without `salt`."""
    return hashlib.blake2b(term.encode(errors="replace"), key=salt.encode(), digest_size=12).hexdigest()


def embed_document(text: str, salt: str, average_term_count: int) -> SparseVector:
    """Return the BM25 vector of a document's hashed terms. `average_term_count` is BM25's average document length."""
    vector = _get_bm25_model(average_term_count).embed_document(_join_hashed_terms(text, salt))
    return SparseVector(vector.indices, vector.values)


def embed_query(text: str, salt: str) -> SparseVector:
    """Return the query vector that matches documents from `embed_document` with the same `salt`."""
    vector = _get_bm25_model(1).embed_query(_join_hashed_terms(text, salt))
    return SparseVector(vector.indices, vector.values)


def embed_plain_document(text: str, average_term_count: int) -> SparseVector:
    """Return a document's BM25 vector for a temporary index. The words are not hashed, so Qdrant can stem them."""
    vector = _get_bm25_model(average_term_count, uses_stemmer=True).embed_document(_join_tokens(text))
    return SparseVector(vector.indices, vector.values)


def embed_plain_query(text: str) -> SparseVector:
    """Return the query vector that matches documents from `embed_plain_document`."""
    vector = _get_bm25_model(1, uses_stemmer=True).embed_query(_join_tokens(text))
    return SparseVector(vector.indices, vector.values)


@lru_cache(50_000)
def _stem_word(word: str) -> str:
    require_stemmer("Keyword search")
    return str(py_rust_stemmers.SnowballStemmer("english").stem_word(word))


def _join_hashed_terms(text: str, salt: str) -> str:
    return " ".join([hash_term(salt, term) for term in extract_terms(text)])


def _join_tokens(text: str) -> str:
    """Join the tokens with spaces. Those of unspaced scripts are hashed, or Qdrant's stemmer would split bigrams."""
    return " ".join([hash_term("", token) if _UNSPACED_CHARACTER.match(token) else token for token in tokenize(text)])


@cache
def _get_bm25_model(average_term_count: int, *, uses_stemmer: bool = False) -> edge.Bm25:
    config = edge.Bm25Config(
        b=_LENGTH_PENALTY,
        avg_len=average_term_count,
        tokenizer=edge.TokenizerType.Whitespace,
        stopwords=edge.StopwordsSet(),
        stemmer=edge.SnowballParams(edge.SnowballLanguage.English) if uses_stemmer else edge.DisabledStemmer(),
    )
    return edge.Bm25(config)

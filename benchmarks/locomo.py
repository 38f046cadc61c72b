"""Turn-level recall@10 of the memory store on LoCoMo: `python benchmarks/locomo.py DIRECTORY`.

DIRECTORY holds the data set's JSON (Maharana et al. 2024, CC BY-NC 4.0), which is not part of this project. Each turn
is added as "Speaker: text" with its session's date. A question of categories 1 to 4 scores the share of its evidence
turns that are among the ten hits. Questions that name no evidence are left out.

With `--tune`, the ranking's weights are also chosen afresh for each conversation, from the other conversations alone.
"""

import argparse
import asyncio
import itertools
import json
import re
import tempfile
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from statistics import mean
from unittest import mock

from perdure import MemoryStore
from perdure.core.settings import Settings
from perdure.services.search import ranking

CATEGORIES = {1: "multi-hop", 2: "temporal", 3: "open-domain", 4: "single-hop"}
CANDIDATE_WEIGHTS = {
    "borrowed word": (0, 0.7),
    "neighbour": (0.25, 0.5, 0.75),
    "occasion": (0.3, 0.6),
    "subject": (0, 2, 4, 6),
}


@dataclass
class Question:
    """A question, its evidence, and what the search returned for it."""

    conversation: str
    category: int
    evidence: list[str | None]  # the memories' ids; None for a turn that the conversation lacks
    hits: list[str]
    candidates: list[ranking.Candidate]

    def compute_recall(self, hits):
        """Return the fraction of the evidence that is among `hits`."""
        return sum(memory_id in hits for memory_id in self.evidence) / len(self.evidence)


def iterate_turns(conversation):
    """Yield each turn of `conversation` as an item for `add_many`."""
    for session, session_turns in conversation.items():
        if re.fullmatch(r"session_\d+", session):
            session_time = datetime.strptime(conversation[f"{session}_date_time"], "%I:%M %p on %d %B, %Y").replace(
                tzinfo=UTC
            )
            yield from (
                {"text": f"{turn['speaker']}: {turn['text']}", "source": turn["dia_id"], "at": session_time}
                for turn in session_turns
            )


async def ask_questions(store, sample):
    """Store the conversation of `sample`, and search for each of its questions."""
    user = sample["sample_id"]
    ids = {
        memory.source: memory.id for memory in await store.add_many(iterate_turns(sample["conversation"]), user=user)
    }
    for question in sample["qa"]:
        # A few entries hold several ids in one string.
        evidence = [ids.get(turn_id) for turn_id in set(re.findall(r"D\d+:\d+", " ".join(question["evidence"])))]
        if question["category"] in CATEGORIES and evidence:
            with mock.patch.object(ranking, "rank_candidates", wraps=ranking.rank_candidates) as rank_spy:
                hits = await store.search(question["question"], user=user, limit=10)
            yield Question(user, question["category"], evidence, [hit.id for hit in hits], *rank_spy.call_args.args)


def cross_validate_weights(questions):
    """Each question's recall, under the weights that are best for the other conversations."""
    trials = []
    for weights in itertools.product(*CANDIDATE_WEIGHTS.values()):
        with mock.patch.dict(ranking.WEIGHTS, zip(CANDIDATE_WEIGHTS, weights, strict=True)):
            trials.append(
                [
                    (
                        question,
                        question.compute_recall(
                            [entry.id for entry, _ in ranking.rank_candidates(question.candidates)[:10]]
                        ),
                    )
                    for question in questions
                ]
            )
    for name in dict.fromkeys(entry.conversation for entry in questions):
        best_trial = max(
            trials, key=lambda scored: mean(recall for question, recall in scored if question.conversation != name)
        )
        yield from (recall for question, recall in best_trial if question.conversation == name)


async def measure_recall(samples, tune):
    """Print the recall for each conversation and category."""
    questions = []
    with tempfile.TemporaryDirectory() as home:
        async with MemoryStore.open(Settings(home=home, database_url=None, qdrant_url=None)) as store:
            for sample in samples:
                questions += (sample_questions := [question async for question in ask_questions(store, sample)])
                print_recall(
                    sample["sample_id"], [question.compute_recall(question.hits) for question in sample_questions]
                )
    for category, name in CATEGORIES.items():
        print_recall(
            name, [question.compute_recall(question.hits) for question in questions if question.category == category]
        )
    print_recall("recall@10", [question.compute_recall(question.hits) for question in questions])
    if tune and len(samples) > 1:
        print_recall("left out", list(cross_validate_weights(questions)))


def print_recall(name, recalls):
    """Print the mean of `recalls`, if there are any."""
    if recalls:
        print(f"{name:12} {mean(recalls):.3f}  ({len(recalls)} questions)", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tune", action="store_true")
    directory = (arguments := parser.parse_args()).directory
    if not (files := sorted(directory.glob("*.json"))):
        parser.error(f"{directory} holds no JSON file")
    asyncio.run(measure_recall([sample for file in files for sample in json.loads(file.read_bytes())], arguments.tune))

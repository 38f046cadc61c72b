"""`tree` beside a single chain of thoughts on Game of 24: `python benchmarks/game24.py DIRECTORY`, which holds 24.csv.

This tests the search, not a model. The proposer and the scorer are scripts that know the game and err on purpose:
- The proposer combines two numbers. With probability --skill it picks a move that can still reach 24, if there is one;
  otherwise any legal move.
- The scorer knows whether 24 can still be reached, and says the opposite with probability --error. It gives 0.6 to 0.95
  for yes and 0.05 to 0.4 for no. It reads a single last number without error.
Both are seeded by the puzzle and the moves. The single chain is the same proposer, asked once at each of three steps.
Since the tree makes more calls, the best of as many independent chains as its proposals would pay for is computed too.
"""

import argparse
import asyncio
import csv
import json
import logging
import random
import re
from collections import Counter
from fractions import Fraction
from functools import cache
from itertools import permutations
from pathlib import Path

import structlog

from perdure import Agent, Budget
from perdure.strategies import Tree
from perdure.testing import Harness, ScriptedModel

MAX_CONCURRENT_TASKS = 10


@cache
def list_moves(numbers):
    """Return the numbers that each legal move leaves, by the move's notation."""
    numbers_by_move = {}
    for left_index, right_index in permutations(range(len(numbers)), 2):
        left_operand = numbers[left_index]
        right_operand = numbers[right_index]
        other_numbers = [number for index, number in enumerate(numbers) if index not in (left_index, right_index)]
        values_by_operator = (
            {"+": left_operand + right_operand, "*": left_operand * right_operand, "-": left_operand - right_operand}
            if left_operand >= right_operand
            else {}
        )
        for operator, value in (
            values_by_operator | ({"/": left_operand / right_operand} if right_operand else {})
        ).items():
            numbers_by_move[f"<{left_operand} {operator} {right_operand} = {value}>"] = tuple(
                sorted([*other_numbers, value])
            )
    return numbers_by_move


@cache
def is_solvable(numbers):
    """Whether some sequence of moves makes 24 from `numbers`."""
    return numbers == (24,) or any(map(is_solvable, list_moves(numbers).values()))


def apply_moves(puzzle, moves):
    """Return the numbers that remain of `puzzle` after `moves`."""
    numbers = tuple(sorted(map(Fraction, puzzle.split())))
    for move in moves:
        numbers = list_moves(numbers)[move]
    return numbers


def parse_prompt(text):
    """Return the puzzle and the moves that a prompt names."""
    return re.search(r"Make 24 from ([\d ]+)\.", text)[1], re.findall(r"<.*?>", text)


def propose_move(options, puzzle, moves, sample):
    """Return the scripted proposer's next move."""
    rng = random.Random(f"{options.seed} {puzzle} {moves} {sample}")
    legal_moves = list_moves(apply_moves(puzzle, moves))
    winning_moves = [move for move, remaining_numbers in legal_moves.items() if is_solvable(remaining_numbers)]
    return rng.choice(winning_moves if winning_moves and rng.random() < options.skill else list(legal_moves))


def score_moves(options, puzzle, moves):
    """Return the scripted scorer's rating of `moves`."""
    rng = random.Random(f"{options.seed} {puzzle} {moves} score")
    remaining_numbers = apply_moves(puzzle, moves)
    if len(remaining_numbers) == 1:
        return float(is_solvable(remaining_numbers))
    return (
        rng.uniform(0.6, 0.95)
        if is_solvable(remaining_numbers) != (rng.random() < options.error)
        else rng.uniform(0.05, 0.4)
    )


def is_solved_by_chain(options, puzzle, sample):
    """Whether three consecutive proposals solve `puzzle`."""
    moves = []
    for _ in range(3):
        moves.append(propose_move(options, puzzle, moves, f"chain {sample}"))
    return apply_moves(puzzle, moves) == (24,)


async def measure_strategies(options, puzzles):
    """Play `puzzles` with a tree and with a chain, and print the figures."""
    proposals = Counter()

    def generate_reply(request):
        puzzle, moves = parse_prompt(request.text)
        if number := re.search(r"Write only number (\d+)", request.text):
            proposals[puzzle] += 1
            return propose_move(options, puzzle, moves, number[1])
        return " ".join(moves) or "I found nothing."

    strategies = {
        "tree": Tree(
            branches=5, depth=3, score=lambda goal, thoughts: score_moves(options, parse_prompt(goal)[0], thoughts)
        ),
        "chain": Tree(branches=1, depth=3, score=lambda goal, thoughts: 0.5 + len(thoughts) / 10),  # never prunes
    }
    agents = [Agent(name, strategy=strategy, budget=Budget(steps=100)) for name, strategy in strategies.items()]
    figures = {"puzzles": len(puzzles), "skill": options.skill, "error": options.error}
    semaphore = asyncio.Semaphore(MAX_CONCURRENT_TASKS)
    async with Harness(agents, ScriptedModel(generate_reply)) as harness:

        async def solve_puzzle(name, puzzle):
            async with semaphore:
                result = await harness.run(f"Make 24 from {puzzle}.", agent=name)
            return apply_moves(puzzle, re.findall(r"<.*?>", result.answer)) == (24,), result.usage.steps

        for name in ("chain", "tree"):
            proposals.clear()
            solved, calls = zip(*await asyncio.gather(*(solve_puzzle(name, puzzle) for puzzle in puzzles)), strict=True)
            figures[name] = {"solved": sum(solved), "mean_model_calls": sum(calls) / len(calls)}
            print(
                f"{name}: {sum(solved)} of {len(puzzles)} solved, {sum(calls) / len(calls):.1f} calls each", flush=True
            )
    chain_count = round(proposals.total() / len(puzzles) / 3)
    solved = sum(
        any(is_solved_by_chain(options, puzzle, sample) for sample in range(chain_count)) for puzzle in puzzles
    )
    print(json.dumps(figures | {"best_of_chains": {"chains": chain_count, "solved": solved}, "seed": options.seed}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--ranks", type=int, nargs=2, default=[901, 1000])
    parser.add_argument("--skill", type=float, default=0.3)
    parser.add_argument("--error", type=float, default=0.2)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not (csv_path := arguments.directory / "24.csv").is_file():
        parser.error(f"there is no {csv_path}")
    rows = csv.DictReader(csv_path.read_text(encoding="utf-8-sig").splitlines())
    selected_puzzles = [row["Puzzles"] for row in rows if arguments.ranks[0] <= int(row["Rank"]) <= arguments.ranks[1]]
    if not selected_puzzles:
        parser.error("no puzzle has those ranks")
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
    asyncio.run(measure_strategies(arguments, selected_puzzles))

"""Generators of malformed input. `FUZZ=100 pytest tests/test_fuzzing.py` tries a hundred times as many examples."""

import copy
import json
import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

SPECIAL_TOKENS = [
    *"[]{}\"':,#&*!|>%@-?`\\$. \t\r\n\0",
    "\\ud800",
    "\\u0000",
    "```",
    "${",
    "$a.",
    "\u017f",
    "\x85",
    "\ufeff",
    "😀",
]
NUMBERS = ["NaN", "-Infinity", "1e999", "-1", "0", "0.5", "9" * 400, "9" * 5000]
NESTED_ARRAYS = ["[" * depth + "]" * depth for depth in (150, 260)]  # PyYAML takes seconds over a deeper one


def create_seeded_settings(example_count):
    return settings(
        max_examples=example_count * int(os.environ.get("FUZZ", 1)),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def generate_junk_text(*extra_tokens):
    return st.lists(st.sampled_from([*SPECIAL_TOKENS, *extra_tokens]) | st.text(max_size=3), max_size=8).map("".join)


@st.composite
def generate_spliced_text(draw, text, *extra_tokens):
    """The text with a few stretches replaced, repeated or cut out."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.sampled_from(range(len(text) + 1)))
        end = start + draw(st.sampled_from([0, 1, 5, 30, len(text)]))
        text = (
            text[:start]
            + draw(st.sampled_from([*SPECIAL_TOKENS, *NUMBERS, *extra_tokens, "", text[start:end] * 2]))
            + text[end:]
        )
    return text


@st.composite
def generate_altered_json(draw, data, *extra_tokens):
    """The data as JSON, still well-formed, with a few of its values replaced, removed or put in another's place."""
    data = copy.deepcopy(data)
    raw_literals = [*NUMBERS, *NESTED_ARRAYS, '"\\ud800"', '{"\\ud800": 1}', '"\\u0000"']
    values = [
        None,
        True,
        "",
        " ",
        "no",
        "(",
        [],
        {},
        [None],
        [[]],
        {"a": "b"},
        {"name": []},
        {"import": "a"},
        *extra_tokens,
    ]
    values += [f"<odd {number}>" for number in range(len(raw_literals))]
    for _ in range(draw(st.integers(1, 2))):
        if not (slots := list(_iterate_slots(data))):
            break
        (container, key) = draw(st.sampled_from(slots))
        operation = draw(st.sampled_from("rrrrmd"))
        if operation == "d":
            del container[key]
        else:
            container[key] = copy.deepcopy(
                draw(
                    st.sampled_from(
                        values
                        if operation == "r"
                        else [other_container[other_key] for other_container, other_key in slots]
                    )
                )
            )
    text = json.dumps(data)
    for number, literal in enumerate(raw_literals):
        text = text.replace(f'"<odd {number}>"', literal)
    return text


def _iterate_slots(data):
    for key in data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
        yield data, key
        yield from _iterate_slots(data[key])

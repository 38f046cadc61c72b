import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.core.utils.text import count_bytes
from perdure.memory.knowledge.chunking import MAX_PASSAGE_BYTES
from tests.support.documents import read_passages


def test_markdown_is_split_at_headings_outside_code_blocks():
    text = "---\ntitle: Help\n---\n# Shop\nHello.\n\n"
    text += "Returns\n---\nThirty days.\n\n```\n# no\n\nx\n```\n## Soon\n# End\n- a"
    assert read_passages(text, ".md") == [
        (None, "title: Help"),
        ("Shop", "Hello."),
        ("Shop > Returns", "Thirty days.\n\n```\n# no\n\nx\n```"),
        ("Shop > Soon", "Soon"),
        ("End", "- a"),
    ]


def test_long_text_is_split_at_sentence_boundaries():
    for sentence in ("The parcel left the depot on time. ", "包裹已经按时离开仓库。"):
        passages = [text for _, text in read_passages(sentence * 100, ".txt")]
        assert len(passages) > 2
        assert all(text.endswith(sentence.strip()) for text in passages)


def test_each_passage_of_a_long_table_repeats_its_header():
    table = read_passages("| Zone | Fee |\n|---|---|\n" + "| Europe | 5 |\n" * 200, ".md")
    assert len(table) > 2
    assert all(text.startswith("| Zone | Fee |\n|-|-|\n| Europe") for _, text in table)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["word ", "x", "汉", ". ", "\n", "\n\n", "- "]), st.integers(1, 700))))
def test_chunking_is_lossless_and_respects_max_passage_bytes(runs):
    text = "".join(fragment * count for fragment, count in runs)
    passages = [passage for _, passage in read_passages(text, ".txt")]
    assert "".join("".join(passages).split()) == "".join(text.split())
    assert all(0 < count_bytes(passage) <= MAX_PASSAGE_BYTES for passage in passages)


@pytest.mark.parametrize(("column_count", "length"), [(3, 5), (3, 2500), (40, 3), (200, 10), (2, 480)])
def test_each_value_of_a_long_or_wide_table_stays_with_its_columns_name(column_count, length):
    names = [f"column number {column}" for column in range(column_count)]
    rows = [
        [f"r{row}", *(f"c{column}r{row} " * (length // 5 + 1) for column in range(1, column_count))]
        for row in range(60)
    ]
    table = "\n".join(f"| {' | '.join(row)} |" for row in (names, ["---"] * column_count, *rows))
    cells = set()
    for _, passage in read_passages(table, ".md"):
        assert count_bytes(passage) <= MAX_PASSAGE_BYTES
        for fragment in passage.split("\n\n"):
            first_line, *lines = fragment.split("\n")
            if first_line.startswith("|"):
                grid = [[cell.strip() for cell in line.strip("|").split("|")] for line in (first_line, *lines[1:])]
                labelled_values = [(row[0], *pair) for row in grid[1:] for pair in zip(grid[0], row, strict=True)]
            else:
                labelled_values = [(first_line.partition(": ")[2], *line.split(": ")) for line in lines]
            cells |= {
                (row, name, word) for row, name, value in labelled_values for word in value.split() if name != names[0]
            }
    assert cells == {
        (f"r{row}", names[column], f"c{column}r{row}") for row in range(60) for column in range(1, column_count)
    }

"""What a type checker makes of users' programs."""

import re
import subprocess
import sys

from tests.test_docs import PAGES, ROOT, find_code_blocks

# The manual's blocks have few annotations, await outside functions, and use names that the prose introduces.
LENIENT = (
    "# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-any-generics, no-warn-return-any\n"
    '# mypy: disable-error-code="top-level-await, await-not-async, name-defined, no-redef, var-annotated"\n'
    '# mypy: disable-error-code="syntax, empty-body"\n'
    "import perdure\nfrom perdure import tool\nclient: perdure.Client\n"
)
TYPED_DEPS = """
from dataclasses import dataclass

from perdure import ToolContext, tool


@dataclass
class Bank:
    rate: int


@tool(effect="read")
def convert(ctx: ToolContext[Bank], amount: int) -> int:
    print(ctx.deps.rat)
    return amount * ctx.deps.rate


@tool
def untyped(ctx: ToolContext) -> None:
    print(ctx.deps.anything)
"""


def test_the_manuals_python_passes_and_a_misspelt_dependency_does_not(tmp_path):
    for page in PAGES:
        if source := "".join(find_code_blocks(page, "python")):
            (tmp_path / f"page_{page.stem.replace('-', '_')}.py").write_text(LENIENT + source)
    (tmp_path / "deps.py").write_text(TYPED_DEPS)
    # Run from the project, mypy finds the cache that `make lint` has filled.
    result = subprocess.run([sys.executable, "-m", "mypy", tmp_path], cwd=ROOT, capture_output=True, text=True)
    errors = re.findall(r"(\w+)\.py:\d+: error: (.*)", result.stdout)
    assert errors == [("deps", '"Bank" has no attribute "rat"; maybe "rate"?  [attr-defined]')], (
        result.stdout + result.stderr
    )

"""Follows the recipes of CONTRIBUTING.md in a copy of the source tree."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.test_docs import CONTRIBUTING, ROOT, parse_page


def apply_diff(path, diff_lines):
    """Replace the diff's context and removed lines, which must occur once, with its context and added lines."""
    old_text = "".join(line[1:] for line in diff_lines if line[0] in " -")
    new_text = "".join(line[1:] for line in diff_lines if line[0] in " +")
    source = path.read_text() if old_text else ""
    assert source.count(old_text) == 1, f"{path} does not contain exactly one copy of:\n{old_text}"
    path.write_text(source.replace(old_text, new_text))


def apply_recipes(checkout):
    """Apply every code block to `checkout`, and return the paths of the test files that were added."""
    test_paths = []
    for block in (token for token in parse_page(CONTRIBUTING) if token.type == "fence"):
        header, *lines = block.content.splitlines(keepends=True)
        relative_path = header.split()[-1]
        if block.info == "diff":
            apply_diff(checkout / relative_path, lines)
        else:
            with (checkout / relative_path).open("x") as file:
                file.writelines(lines)
        if relative_path.startswith("tests/"):
            test_paths.append(relative_path)
    return test_paths


@pytest.mark.server
def test_the_tests_of_all_recipes_pass(tmp_path):
    for directory in ("src", "activities", "workflows", "worker", "tests"):
        shutil.copytree(ROOT / directory, tmp_path / directory, symlinks=True)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    test_paths = apply_recipes(tmp_path)

    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'temp'}", *test_paths]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env["PYTHONPATH"] = str(tmp_path / "src")
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "3 passed" in result.stdout

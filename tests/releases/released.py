"""Extracts the code of an earlier release from the Git history, so that a test can run it."""

import io
import subprocess
import tarfile
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
COMMITS = {"0.1.0": "6b80445bc5cc688ef89fd2f9398b137506b0e961", "0.2.0": "f4cec2dcc23cef62d2bd74821d8592d034922182"}


def is_available(version):
    """Return whether the commit of `version` exists. It does not in a shallow clone or a source archive."""
    command = ["git", "-C", REPOSITORY, "cat-file", "-e", COMMITS[version]]
    return subprocess.run(command, capture_output=True).returncode == 0


def extract_release(version, directory):
    """Extract `version` into `directory`, and return the environment variables that select its code."""
    command = ["git", "-C", REPOSITORY, "archive", COMMITS[version], "src", "workflows", "activities", "worker"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout)) as archive:
        archive.extractall(directory / version, filter="tar")
    return {"PYTHONPATH": f"{directory / version / 'src'}:{REPOSITORY}"}

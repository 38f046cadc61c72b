"""Reading users' text files, and creating Perdure's own directories.

PERDURE_HOME is kept private, because it holds tasks' content and the codec's token, and is often in a git checkout.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from perdure.core.errors import PerdureError


def read_text(path: Path) -> str:
    """Read a UTF-8, UTF-16 or UTF-32 file, and convert every line ending to a line feed."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise PerdureError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PerdureError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    text = re.sub(r"\r*\n|\r", "\n", text)
    # These decode, but are not text: NULs from UTF-16 that was appended to UTF-8, the Ctrl-Z that Windows' `copy`
    # adds, and a second file's byte order mark.
    if control_character := re.search("(?m)[\0\x1a]|^\ufeff", text):
        line = text.count("\n", 0, control_character.start()) + 1
        raise PerdureError(
            f"{path}, line {line}: this holds the invisible character {control_character[0]!r}, "
            "which joining two files can leave. "
            "Remove it, and save the file as UTF-8."
        )
    return text


@contextmanager
def explain_write_errors(directory: Path) -> Iterator[None]:
    """Convert an OSError into a `PerdureError` that names `directory` and the settings that relocate it."""
    try:
        yield
    except OSError as error:
        raise PerdureError(
            f"Cannot write to {directory}: {error.strerror or error}. "
            "Correct that, or point PERDURE_HOME (state) or PERDURE_CACHE (downloads) at another directory."
        ) from error


DATABASE_FILE = "perdure.db"
INDEX_DIRECTORY = "index"
_DEFAULT_NAME = ".perdure"
_OWN_ENTRIES = {
    *(DATABASE_FILE, f"{DATABASE_FILE}-wal", f"{DATABASE_FILE}-shm"),
    *(INDEX_DIRECTORY, "temporal", "attended", "server", ".gitignore"),
}


def create_home_directory(home: Path) -> None:
    """Create PERDURE_HOME, or make an existing one private. Raises OSError.

    If the directory also holds the user's own files, only Perdure's entries in it are made private.
    """
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    if home.name == _DEFAULT_NAME or all(entry.name in _OWN_ENTRIES for entry in home.iterdir()):
        _make_private(home)
    for file in home.glob(f"{DATABASE_FILE}*"):
        with suppress(OSError):  # the file is another user's, or SQLite has just removed it
            file.chmod(0o600)


def create_home_subdirectory(directory: Path) -> None:
    """Create a private directory in PERDURE_HOME. Raises OSError."""
    create_home_directory(directory.parent)
    directory.mkdir(mode=0o700, exist_ok=True)
    _make_private(directory)


def _make_private(directory: Path) -> None:
    """Hide `directory` from other users and from git, where that is possible.

    A mounted volume may be read-only, or belong to another user. Its owner has then chosen who can read it.
    """
    with suppress(OSError):
        directory.chmod(0o700)
    with suppress(OSError), (directory / ".gitignore").open("x") as file:
        file.write("*\n")

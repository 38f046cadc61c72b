"""Downloads a model's files with `huggingface_hub`.

The library's calls block, so they run in daemon threads. Ctrl-C then ends a command even if a download has stalled.
"""

import asyncio
import hashlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import httpx2
import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from perdure.core.errors import PerdureError
from perdure.core.utils.concurrency import run_in_daemon_thread
from perdure.core.utils.hub_client import limit_hub_timeouts
from perdure.core.utils.text import make_preview

_LISTING_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Repository:
    """One revision of a Hugging Face model repository."""

    name: str
    revision: str
    checksums_by_file: dict[str, str | None]  # SHA-256, which the listing has only for LFS files

    @classmethod
    async def fetch_latest(cls, name: str) -> Repository:
        """List the files of the latest revision of the repository `name`."""

        def fetch_listing() -> Repository:
            model_info = huggingface_hub.HfApi().model_info(name, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS)
            checksums = {file.rfilename: file.lfs.sha256 if file.lfs else None for file in model_info.siblings or ()}
            return cls(name, model_info.sha or constants.DEFAULT_REVISION, checksums)

        return await _call_hub(name, fetch_listing)

    async def fetch_total_size(self, file_names: Sequence[str]) -> int:
        """Return the total size in bytes. This sends one request per file, because a mirror may not list sizes."""
        urls = [huggingface_hub.hf_hub_url(self.name, file_name, revision=self.revision) for file_name in file_names]
        return await _call_hub(
            self.name, lambda: sum(huggingface_hub.get_hf_file_metadata(url).size or 0 for url in urls)
        )

    async def download_files(
        self, file_names: Sequence[str], directory: Path, report_progress: Callable[[int], None]
    ) -> None:
        """Download and verify the files that `directory` lacks. `report_progress` receives its size in bytes."""
        cancel_event = threading.Event()

        class ProgressHook(tqdm):
            """The library's only callback. It can count one file on two bars, so progress is measured on disk."""

            def update(self, n: float | None = 1) -> None:
                if cancel_event.is_set():
                    raise asyncio.CancelledError
                report_progress(_measure_directory(directory))

        for partial_file in directory.rglob("*.incomplete"):  # the library never resumes these
            partial_file.unlink(missing_ok=True)

        options: dict[str, Any] = {"local_dir": directory, "tqdm_class": partial(ProgressHook, disable=True)}
        download_file = partial(huggingface_hub.hf_hub_download, self.name, revision=self.revision, **options)
        try:
            for file_name in file_names:
                await _call_hub(self.name, partial(download_file, file_name))
                await run_in_daemon_thread(partial(self._verify_checksum, file_name, directory))
                report_progress(_measure_directory(directory))
        finally:
            cancel_event.set()

    def _verify_checksum(self, file_name: str, directory: Path) -> None:
        """Delete a corrupt file and raise. The library checks only sizes, so the file would stay in the cache."""
        expected_checksum = self.checksums_by_file[file_name]
        if not expected_checksum:
            return
        path = directory / file_name
        with path.open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
        if checksum != expected_checksum:
            path.unlink()
            raise PerdureError(f"{self.name}/{file_name} failed its SHA-256 check and was deleted. Try again.")


def _measure_directory(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


async def _call_hub[T](repository_name: str, function: Callable[[], T]) -> T:
    """Run a blocking `huggingface_hub` call, and convert its errors to a `PerdureError` with a remedy."""
    try:
        limit_hub_timeouts()
        return cast(T, await run_in_daemon_thread(function))
    except errors.OfflineModeIsEnabled:
        raise PerdureError(
            f"{repository_name} is not in the cache and HF_HUB_OFFLINE is set. Unset it, or name a local file."
        ) from None
    except errors.HfHubHTTPError as error:
        status_code = error.response.status_code
        is_access_error = status_code in (401, 403, 404)
        remedy = "Check its name; if it is private or gated, set HF_TOKEN." if is_access_error else "Try again later."
        raise PerdureError(f"Hugging Face answered {status_code} for {repository_name}. {remedy}") from error
    except (httpx2.HTTPError, OSError, RuntimeError, ValueError, KeyError, TypeError) as error:
        if isinstance(error, OSError) and error.errno:  # a file system error, which the caller reports
            raise
        cause = make_preview(str(error), 300).rstrip(".") or type(error).__name__
        raise PerdureError(
            f"Could not fetch {repository_name} from {constants.ENDPOINT}: {cause}. "
            "Check the network, HF_ENDPOINT and any proxy, and try again. Or set PERDURE_MODEL to another model."
        ) from error

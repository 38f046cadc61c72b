"""Resolves the model name after `local:` to a GGUF file, which is downloaded, converted and cached if necessary."""

import asyncio
import hashlib
import os
import re
import shutil
import threading
import uuid
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from rich import filesize

from perdure.core.errors import PerdureError
from perdure.core.utils import lazy
from perdure.core.utils.filesystem import explain_write_errors
from perdure.core.utils.progress import print_status, show_progress
from perdure.services.local_servers.hub import Repository
from perdure.services.local_servers.processes import hold_file_lock

if TYPE_CHECKING:
    from perdure.services.local_servers import gguf_conversion
else:
    gguf_conversion = lazy.import_lazily("perdure.services.local_servers.gguf_conversion")

_HUB_SPEC = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(/(?P<file>.+\.gguf))?")
_SHARD_SUFFIX = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_AUXILIARY_GGUF_FILE = re.compile(r"mmproj|imatrix\.gguf")
# In order of preference for a CPU. The first is about half the size of Q8_0, with little loss of quality.
_QUANTIZATIONS = ("Q4_K_M", "Q4_K_S", "Q4_K", "Q5_K", "Q4_0", "IQ4", "Q6_K", "Q8_0", "Q5", "F16", "Q3")

type _ModelBuilder = Callable[[Path], Awaitable[list[Path]]]  # creates GGUF files under a staging directory


async def ensure_gguf_file(spec: str, cache_directory: Path) -> Path:
    """Return the GGUF file for `spec`: a path to a file or a directory, `OWNER/REPO` or `OWNER/REPO/FILE.gguf`.

    Raises:
        PerdureError: `spec` is invalid, or the download or the conversion failed.
    """
    path = Path(os.path.expanduser(spec)).absolute()
    models_directory = cache_directory.absolute() / "models"
    if spec and os.path.isfile(path):
        return _validate_gguf_file(path)
    if spec and os.path.isdir(path):
        return await _resolve_directory(path, models_directory)
    if match := _HUB_SPEC.fullmatch(spec):
        build_model = partial(_build_from_hub, match["repository"], match["file"])
        return await _ensure_cached_model(models_directory / spec.replace("/", "--"), spec, build_model)
    raise PerdureError(
        f"The model 'local:{spec}' is neither an existing file or directory nor a Hugging Face name. "
        "Write local:OWNER/REPO, local:OWNER/REPO/FILE.gguf, or local: and a path."
    )


def choose_gguf_file(file_names: Collection[str]) -> str | None:
    """Return the model file that has the preferred quantization. For a sharded model, return the first shard."""

    def rank_file(file_name: str) -> tuple[int, str]:
        ranks = (rank for rank, quantization in enumerate(_QUANTIZATIONS) if quantization in file_name.upper())
        return next(ranks, len(_QUANTIZATIONS)), file_name

    model_files = [name for name in file_names if name.endswith(".gguf") and not _AUXILIARY_GGUF_FILE.search(name)]
    return min(model_files, key=rank_file, default=None)


def _list_shards(file_name: str) -> list[str]:
    match = _SHARD_SUFFIX.search(file_name)
    if not match:
        return [file_name]
    shard_count = int(match[1])
    return [_SHARD_SUFFIX.sub(f"-{number:05}-of-{match[1]}.gguf", file_name) for number in range(1, shard_count + 1)]


def _validate_gguf_file(path: Path) -> Path:
    try:
        with path.open("rb") as file:
            if file.read(4) == b"GGUF":
                return path
    except OSError as error:
        raise PerdureError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    raise PerdureError(f"{path} is not a GGUF file. Name a GGUF file, or a directory with config.json and safetensors.")


async def _ensure_cached_model(model_directory: Path, model_name: str, build_model: _ModelBuilder) -> Path:
    """Return the model in `model_directory`, which is built and then created atomically if it is missing.

    The staging directory of `build_model` is kept after an interruption, so the next attempt can reuse its files.
    """
    if model_path := _find_cached_model(model_directory):
        return model_path

    wait_message = f"Waiting for another process to prepare {model_name}"
    async with hold_file_lock(Path(f"{model_directory}.lock"), wait_message=wait_message):
        if model_path := _find_cached_model(model_directory):
            return model_path

        with explain_write_errors(model_directory.parent):
            staging_directory = Path(f"{model_directory}.partial")
            paths = await build_model(staging_directory)
            await asyncio.to_thread(_sync_files, paths)

            output_directory = staging_directory / uuid.uuid4().hex
            output_directory.mkdir()
            for path in paths:
                path.rename(output_directory / path.name)
            shutil.rmtree(model_directory, ignore_errors=True)
            output_directory.rename(model_directory)
            await asyncio.to_thread(shutil.rmtree, staging_directory)
        return model_directory / paths[0].name


def _find_cached_model(model_directory: Path) -> Path | None:
    return min(model_directory.glob("*.gguf"), default=None)


def _sync_files(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())


async def _resolve_directory(source_directory: Path, models_directory: Path) -> Path:
    """Return the GGUF file in `source_directory`, or else the cached conversion of its safetensors checkpoint."""
    stats_by_file = {path.name: path.stat() for path in sorted(source_directory.glob("*")) if path.is_file()}
    if gguf_name := choose_gguf_file(stats_by_file):
        return _validate_gguf_file(source_directory / gguf_name)

    model_name = source_directory.name

    async def build_model(staging_directory: Path) -> list[Path]:
        checkpoint = await asyncio.to_thread(_open_checkpoint, source_directory, model_name, stats_by_file)
        return [await _convert_checkpoint(checkpoint, staging_directory)]

    # The cache key includes sizes and modification times, so a checkpoint that is saved again is converted again.
    file_versions = [(name, file_stat.st_size, file_stat.st_mtime_ns) for name, file_stat in stats_by_file.items()]
    fingerprint = hashlib.sha256(repr([source_directory, *file_versions]).encode()).hexdigest()[:12]
    return await _ensure_cached_model(models_directory / f"{model_name}-{fingerprint}", model_name, build_model)


async def _build_from_hub(repository_name: str, file_name: str | None, staging_directory: Path) -> list[Path]:
    """Download the repository's GGUF file if it has one, and otherwise download and convert its checkpoint."""
    repository = await Repository.fetch_latest(repository_name)
    remote_files = repository.checksums_by_file.keys()
    download_directory = staging_directory / f"revision-{quote(repository.revision, safe='')}"

    if gguf_name := file_name or choose_gguf_file(remote_files):
        shards = _list_shards(gguf_name)
        if missing_shards := [shard for shard in shards if shard not in remote_files]:
            available_files = ", ".join(name for name in remote_files if name.endswith(".gguf")) or "none"
            raise PerdureError(
                f"{repository_name} has no file {missing_shards[0]}. Name one of its GGUF files: {available_files}."
            )
        await _download_with_progress(repository, shards, download_directory, f"{repository_name}/{gguf_name}")
        return [download_directory / shard for shard in shards]

    metadata_files = sorted(remote_files & gguf_conversion.METADATA_FILES)
    await repository.download_files(metadata_files, download_directory, lambda _: None)
    checkpoint = await asyncio.to_thread(_open_checkpoint, download_directory, repository_name, remote_files)
    await _download_with_progress(repository, checkpoint.weight_files, download_directory, repository_name)
    return [await _convert_checkpoint(checkpoint, staging_directory)]


async def _download_with_progress(
    repository: Repository, file_names: list[str], directory: Path, model_name: str
) -> None:
    total_bytes = await repository.fetch_total_size(file_names)
    print_status(
        f"Fetching {model_name} from Hugging Face ({filesize.decimal(total_bytes)}, once) into {directory.parents[1]}"
    )
    with show_progress() as update_progress:
        await repository.download_files(
            file_names,
            directory,
            lambda byte_count: update_progress("Downloading", min(byte_count, total_bytes), total_bytes),
        )


def _open_checkpoint(directory: Path, model_name: str, file_names: Collection[str]) -> gguf_conversion.Checkpoint:
    """Create a `Checkpoint`. Running this in a thread keeps the slow import of its module off the event loop."""
    return gguf_conversion.Checkpoint(directory, model_name, file_names)


async def _convert_checkpoint(checkpoint: gguf_conversion.Checkpoint, staging_directory: Path) -> Path:
    output_path = staging_directory / "converted" / f"{Path(checkpoint.name).name}-Q8_0.gguf"
    output_path.parent.mkdir(parents=True, exist_ok=True)
    total_bytes = checkpoint.measure_weight_files()
    converted_bytes = 0
    cancel_event = threading.Event()

    with show_progress() as update_progress:

        def advance_progress(byte_count: int) -> None:
            nonlocal converted_bytes
            if cancel_event.is_set():
                raise asyncio.CancelledError
            converted_bytes += byte_count
            update_progress("Converting to 8-bit GGUF", converted_bytes, total_bytes)

        conversion = asyncio.create_task(asyncio.to_thread(checkpoint.write_gguf, output_path, advance_progress))
        try:
            await asyncio.shield(conversion)
        finally:
            # The thread must stop writing before the caller releases its lock.
            cancel_event.set()
            await asyncio.wait([conversion])
    return output_path

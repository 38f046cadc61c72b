"""`perdure keys`."""

from typing import Any

from cyclopts import App

from perdure.cli import event_loop
from perdure.cli.options import AsJson
from perdure.cli.render.terminal import create_throttled_printer, print_json, print_line, print_table
from perdure.core.encryption.keys import PLAINTEXT_LABEL, KeyRing, generate_key, get_key_id
from perdure.core.errors import PerdureError
from perdure.core.settings import Settings
from perdure.store import key_rotation
from perdure.store.database import Database

keys = App(name="keys", help="Make encryption keys, and move stored content to the newest.")


@keys.command(name="new")
def print_new_key() -> None:
    """Print a new key for PERDURE_ENCRYPTION_KEYS, or a token for PERDURE_CODEC_TOKEN. It is stored nowhere."""
    print(generate_key())


@keys.command(name="status")
def show_key_status(*, json: AsJson = False) -> None:
    """Count the database's values under each key. Keys are shown by their ids, which are not secret."""
    event_loop.run_command(_print_key_status(json))


@keys.command(name="reencrypt")
def reencrypt_database(*, json: AsJson = False) -> None:
    """Encrypt all stored content with the first key. Workers can keep running, and it is safe to interrupt."""
    event_loop.run_command(_reencrypt_database(json))


async def _print_key_status(as_json: bool) -> None:
    async with Database.open_existing(Settings.load()) as database:
        rows = await _list_key_usage(database)
    if as_json:
        return print_json(rows)
    return print_table(["KEY", "STATE", "VALUES"], ([row["key"], row["state"], f"{row['values']:,}"] for row in rows))


async def _list_key_usage(database: Database) -> list[dict[str, Any]]:
    counts = await key_rotation.count_by_key(database)
    active_label = database.keys.active_label or PLAINTEXT_LABEL
    states = {active_label: "writes"} | {
        label: "reads" for label in [*database.keys.labels, PLAINTEXT_LABEL] if label != active_label
    }
    states |= {label: "missing" for label in counts if label not in states}
    return [{"key": get_key_id(label), "state": state, "values": counts[label]} for label, state in states.items()]


async def _reencrypt_database(as_json: bool) -> None:
    settings = Settings.load()
    print_progress = create_throttled_printer()
    if not KeyRing.from_settings(settings):
        raise PerdureError("PERDURE_ENCRYPTION_KEYS is not set. Make a key with `perdure keys new`.")
    async with Database.open_existing(settings) as database:
        database.retries_outages = True
        await key_rotation.require_keys(database)
        rewritten_count = await key_rotation.reencrypt_all(
            database, lambda count: print_progress(f"{count:,} values so far")
        )
        active_row, *other_rows = await _list_key_usage(database)
    remaining_counts = {row["key"]: row["values"] for row in other_rows if row["values"]}
    if as_json:
        print_json({"key": active_row["key"], "rewritten": rewritten_count, "left": remaining_counts})
    else:
        print_line(
            f"Rewrote {rewritten_count:,} values. {active_row['values']:,} are now ",
            _describe_key(active_row["key"]),
            ".",
        )
    if remaining_counts:
        remaining_text = ", ".join(f"{count:,} {_describe_key(key)}" for key, count in remaining_counts.items())
        raise PerdureError(
            f"Some values are left: {remaining_text}. "
            "Add any key that is missing, give every worker the same first key, and run this again."
        )


def _describe_key(key: str) -> str:
    return key if key == "plain" else f"under the key {key}"

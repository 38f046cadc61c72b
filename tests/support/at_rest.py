"""A desk whose content holds a marker, and ways to look for the marker in histories and tables."""

import json

import pytest
import sqlalchemy as sa

from perdure import Agent, tool
from perdure.core.encryption.keys import generate_key
from perdure.store.schema import metadata

MARKER = "zebra-crossing"
KEY = generate_key()
OTHER_KEY = generate_key()


@tool(name="look", effect="read")
async def look_up_item(what: str) -> str:
    """Look something up."""
    return f"{what} is at the {MARKER}"


@tool(name="pay", approval=True)
async def send_payment(note: str) -> str:
    """Pay."""
    return f"Paid for {note}"


@pytest.fixture
def desk():
    return Agent(name="desk", tools=[look_up_item, send_payment])


def build_command_env(harness, **overrides):
    """For a command that works on a harness's database."""
    settings = harness.settings
    keys = settings.encryption_keys and settings.encryption_keys.get_secret_value()
    variables = {"HOME": settings.home, "DATABASE_URL": settings.database_url, "ENCRYPTION_KEYS": keys, **overrides}
    return {f"PERDURE_{name}": value for name, value in variables.items()}


async def fetch_history_events(client, id):
    """Those of a workflow and of its descendants, as the server holds them."""
    events = list((await client.get_workflow_handle(id).fetch_history()).events)
    for event in list(events):
        if child := event.child_workflow_execution_started_event_attributes.workflow_execution.workflow_id:
            events += await fetch_history_events(client, child)
    return events


def find_events_containing(text, events):
    return [event for event in events if text.encode() in event.SerializeToString()]


async def dump_database(database):
    """Every row of every table, as the database holds it."""
    tables = {name: await database.execute(sa.text(f"SELECT * FROM {name}")) for name in metadata.tables}
    return json.dumps({name: [list(row) for row in rows] for name, rows in tables.items()}, default=str)

"""`perdure migrate`."""

from perdure.cli import event_loop
from perdure.cli.render.terminal import print_line
from perdure.core.settings import Settings
from perdure.store import migrations
from perdure.store.database import Database


def migrate_database() -> None:
    """Bring the database to this release's schema. Stop the workers of the earlier release first."""
    event_loop.run_command(_migrate_database())


async def _migrate_database() -> None:
    async with Database.open(Settings.load(), migrate=True) as database:
        print_line(f"The database {database.url} has schema version {migrations.HEAD}.")

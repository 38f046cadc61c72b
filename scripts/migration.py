"""Write the Alembic migration that brings the newest one up to `store/schema.py`.

    python scripts/migration.py "Add widgets"

Delete the newest migration first to rewrite it, which is allowed only while it is unreleased.
"""

import subprocess
import sys

import sqlalchemy as sa
from alembic import command, config
from alembic.autogenerate import produce_migrations, render_python_code
from alembic.migration import MigrationContext

from perdure.store import migrations, schema

TEMPLATE = '''"""{message}."""

import sqlalchemy as sa
from alembic import op

revision = "{revision:04}"
down_revision = {previous!r}


def upgrade() -> None:
{body}
'''


def render_plain_type(kind, item, context):
    """A migration must not import the schema's own types, which can change after it."""
    return f"sa.{item.impl_instance!r}" if kind == "type" and isinstance(item, sa.TypeDecorator) else False


def main(message):
    """Write the next migration, named after `message`."""
    versions = migrations.MIGRATIONS_DIRECTORY / "versions"
    count = len(list(versions.glob("[0-9]*.py")))
    with sa.create_engine("sqlite://").begin() as connection:
        options = config.Config(attributes={"connection": connection})
        options.set_main_option("script_location", str(migrations.MIGRATIONS_DIRECTORY))
        command.upgrade(options, "head")
        context = MigrationContext.configure(connection, opts={"version_table": migrations.VERSION_TABLE})
        code = render_python_code(
            produce_migrations(context, schema.metadata).upgrade_ops, render_item=render_plain_type
        )
    body = "\n".join(line for line in code.splitlines() if "###" not in line)
    path = versions / f"{count + 1:04}_{message.lower().replace(' ', '_')}.py"
    previous_revision = f"{count:04}" if count else None
    path.write_text(TEMPLATE.format(message=message, revision=count + 1, previous=previous_revision, body=body))
    subprocess.run([sys.executable, "-m", "ruff", "format", "-q", path], check=True)
    print(path)


if __name__ == "__main__":
    main(sys.argv[1])

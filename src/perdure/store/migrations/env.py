"""The Alembic environment, which runs the migrations on the connection that the caller supplies."""

from alembic import context

from perdure.store.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()

"""The PostgreSQL that the other tests rely on."""

import pytest
import sqlalchemy as sa

from tests.support.servers import start_postgres


def execute_statements(url: str, *statements: str) -> object:
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        results = [connection.execute(sa.text(statement)) for statement in statements]
        return results[-1].scalar()


def test_databases_are_separate_and_survive_a_restart():
    with start_postgres() as server:
        first_url = server.create_database()
        second_url = server.create_database()
        execute_statements(first_url, "CREATE TABLE notes (body text)", "INSERT INTO notes VALUES ('é') RETURNING body")
        server.stop()
        with pytest.raises(sa.exc.OperationalError):
            execute_statements(server.url, "SELECT 1")
        server.start()
        assert execute_statements(first_url, "SELECT body FROM notes") == "é"
        assert execute_statements(second_url, "SELECT to_regclass('notes')") is None

"""Validation of PERDURE_DATABASE_URL, whose errors must not reveal the password."""

import pytest

from perdure import PerdureError
from perdure.core.settings import Settings
from perdure.store.database import Database


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [
        ("nonsense", "is not a database URL"),
        ("mysql://me:hunter2@127.0.0.1/x", "neither PostgreSQL nor a SQLite file"),
        ("sqlite://", "neither PostgreSQL nor a SQLite file"),
        ("sqlite:////dev/null/x.db", "Cannot use the database"),
    ],
)
async def test_an_invalid_url_error_names_the_setting_and_omits_the_password(url, expected_message):
    with pytest.raises(PerdureError, match=expected_message) as error_info:
        async with Database.open(Settings(database_url=url)):
            pass
    assert "PERDURE_DATABASE_URL" in str(error_info.value)
    assert "hunter2" not in str(error_info.value)


@pytest.mark.parametrize("scheme", ["postgresql", "postgresql+psycopg", "mysql"])
@pytest.mark.parametrize("password", ["qq@zz", "@zz", "qq@", "qq@zz@zz", "qq@zz/zz", "qq@zz?zz=zz", "qq:qq@zz:1/zz"])
def test_an_unescaped_at_sign_in_a_password_is_rejected_without_revealing_the_password(scheme, password):
    with pytest.raises(PerdureError, match=r"PERDURE_DATABASE_URL.*%40") as error_info:
        Database(Settings(database_url=f"{scheme}://me:{password}@127.0.0.1:5432/shop?sslmode=require"))
    assert "qq" not in str(error_info.value)
    assert "zz" not in str(error_info.value)


def test_an_unescaped_at_sign_in_a_query_option_is_rejected_without_revealing_the_option():
    with pytest.raises(PerdureError, match="%40") as error_info:
        Database(Settings(database_url="postgresql://me@127.0.0.1:5432/shop?password=qq@zz"))
    assert "zz" not in str(error_info.value)


@pytest.mark.parametrize(
    "url_template", ["me:qq%40zz@{}/x", "me@server:qq@{}/x", "me:qq@{}/x?application_name=a@b", "me@{}/x?password=qq"]
)
async def test_a_connection_error_omits_the_password_in_every_url_format(postgres, url_template):
    settings = Settings(database_url="postgresql://" + url_template.format(f"127.0.0.1:{postgres.port}"))
    with pytest.raises(PerdureError, match=r'role "me(@server)?" does not exist') as error_info:
        async with Database.open(settings):
            pass
    assert "qq" not in f"{error_info.value} {settings!r}"

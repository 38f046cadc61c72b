"""Column types for encrypted content and for three-valued states."""

import json
from enum import Enum
from typing import Any
from weakref import WeakKeyDictionary

import pydantic_core
import sqlalchemy as sa

from perdure.core.encryption.keys import ENCRYPTED_PREFIX, KeyRing
from perdure.core.utils.text import replace_surrogates

# The keys of each engine. They are looked up by dialect, because all databases of a process share the tables, and a
# column type sees only the engine's own dialect object.
_KEYS_BY_DIALECT: WeakKeyDictionary[sa.Dialect, KeyRing] = WeakKeyDictionary()
_NO_KEYS = KeyRing()


def register_keys(engine: sa.Engine, keys: KeyRing) -> None:
    """Set the keys with which `engine` encrypts and decrypts columns."""
    _KEYS_BY_DIALECT[engine.dialect] = keys


class BooleanEnum(sa.TypeDecorator[Enum]):
    """An enum whose values are None, True and False, stored in a nullable boolean column."""

    impl = sa.Boolean
    cache_ok = True

    def __init__(self, enum_class: type[Enum]) -> None:
        super().__init__()
        self.enum_class = enum_class

    def process_bind_param(self, value: Enum | None, dialect: sa.Dialect) -> bool | None:
        """Return the stored form of the member `value`."""
        return None if value is None else value.value

    def process_result_value(self, value: bool | None, dialect: sa.Dialect) -> Enum:
        """Return the member whose stored form is `value`."""
        return self.enum_class(value)


class EncryptedJson(sa.TypeDecorator[Any]):
    """JSON in a text column, encrypted if the engine has a key.

    The value is stored as JSON text, because PostgreSQL's text and JSONB types reject a raw NUL. The only meaningful
    SQL condition on such a column is a NULL test.
    """

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        """Serialize `value` as JSON, and encrypt it if the engine has keys."""
        if value is None:
            return None
        try:
            data = pydantic_core.to_json(value)
        except pydantic_core.PydanticSerializationError:
            data = replace_surrogates(json.dumps(value, ensure_ascii=False)).encode()
        return _KEYS_BY_DIALECT.get(dialect, _NO_KEYS).encode_column(data)

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        """Decrypt `value` if it is encrypted, and parse it as JSON."""
        if value is None:
            return None
        if value.startswith(ENCRYPTED_PREFIX):
            return json.loads(_KEYS_BY_DIALECT.get(dialect, _NO_KEYS).decode_column(value))
        return json.loads(value)

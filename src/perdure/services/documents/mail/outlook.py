"""Parses Outlook's .msg files (MS-OXMSG) and winmail.dat (MS-OXTNEF). Both store a message as MAPI properties."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from enum import IntEnum

import compressed_rtf  # type: ignore[import-untyped]
import olefile

from perdure.services.documents.formats import TNEF_SIGNATURE, decode_text
from perdure.services.documents.html import convert_html
from perdure.services.documents.mail.message import Message, check_nesting_depth
from perdure.services.documents.office.conversion import convert_rtf
from perdure.services.documents.results import (
    EmbeddedFile,
    FileText,
)


class _PropertyId(IntEnum):
    """The ids of MAPI properties."""

    SUBJECT = 0x0037
    SUBMIT_TIME = 0x0039
    START_TIME = 0x0060
    END_TIME = 0x0061
    RECIPIENT_TYPE = 0x0C15
    SENDER_NAME = 0x0C1A
    SENDER_ADDRESS = 0x0C1F
    DISPLAY_CC = 0x0E03
    DISPLAY_TO = 0x0E04
    TEXT_BODY = 0x1000
    RTF_BODY = 0x1009
    HTML_BODY = 0x1013
    DISPLAY_NAME = 0x3001
    ADDRESS = 0x3003
    ATTACHMENT_DATA = 0x3701
    SHORT_FILE_NAME = 0x3704
    FILE_NAME = 0x3707
    MEDIA_TYPE = 0x370E
    SMTP_ADDRESS = 0x39FE
    INTERNET_CODE_PAGE = 0x3FDE
    CODE_PAGE = 0x3FFD
    SENDER_SMTP_ADDRESS = 0x5D01


_UNICODE_TYPE = 0x001F
_OBJECT_TYPE = 0x000D
_VARIABLE_LENGTH_TYPES = (_OBJECT_TYPE, 0x001E, _UNICODE_TYPE, 0x0102)
_FIXED_LENGTHS = {0x0005: 8, 0x0006: 8, 0x0007: 8, 0x0014: 8, 0x0040: 8, 0x0048: 16}  # any other type has 4 bytes
_MULTIPLE_VALUES_FLAG = 0x1000
_FIRST_NAMED_ID = 0x8000
_GUID_BYTES = 16
_RECIPIENT_HEADERS = {1: "To", 2: "Cc", 3: "Bcc"}
_CHARSETS = {932: "shift_jis", 936: "gbk", 949: "euc-kr", 950: "big5", 65001: "utf-8"}
_FILETIME_EPOCH = datetime(1601, 1, 1, tzinfo=UTC)

_PROPERTIES_STREAM = "__properties_version1.0"
_VALUE_STREAM_PREFIX = "__substg1.0_"
_EMBEDDED_OBJECT_STORAGE = "__substg1.0_3701000D"

_TNEF_ATTACHMENT_START = 0x9002
_TNEF_PROPERTY_LISTS = (0x9003, 0x9005)
_TNEF_ATTRIBUTES = {
    0x8004: _PropertyId.SUBJECT,
    0x800C: _PropertyId.TEXT_BODY,
    0x800F: _PropertyId.ATTACHMENT_DATA,
    0x8010: _PropertyId.SHORT_FILE_NAME,
    0x9007: _PropertyId.CODE_PAGE,
}


@dataclass
class _Properties:
    """The MAPI properties of a message, a recipient or an attachment, by id."""

    values: dict[int, bytes | str] = field(default_factory=dict)
    charset: str | None = None  # of the strings that are not Unicode

    def add_value(self, property_id: int, property_type: int, data: bytes) -> None:
        self.values[property_id] = data.decode("utf-16-le", "replace") if property_type == _UNICODE_TYPE else data

    def get_text(self, *property_ids: int) -> str:
        """Return the first of these properties that is not empty."""
        for property_id in property_ids:
            value = self.values.get(property_id, "")
            text = value.rstrip("\0") if isinstance(value, str) else decode_text(value.rstrip(b"\0"), self.charset)
            if text:
                return text
        return ""

    def get_bytes(self, property_id: int) -> bytes:
        value = self.values.get(property_id, b"")
        return value if isinstance(value, bytes) else value.encode()

    def get_integer(self, property_id: int, byte_count: int = 4) -> int:
        return int.from_bytes(self.get_bytes(property_id)[:byte_count], "little")

    def get_time(self, property_id: int) -> str:
        ticks = self.get_integer(property_id, 8)
        if not 0 < ticks < 2**61:
            return ""
        return format_datetime(_FILETIME_EPOCH + timedelta(microseconds=ticks // 10))

    def get_charset(self, property_id: int) -> str:
        code_page = self.get_integer(property_id)
        return _CHARSETS.get(code_page, f"windows-{code_page}")


def is_outlook_message(data: bytes) -> bool:
    """Return whether `data` is an OLE file that has the properties stream of a .msg file."""
    try:
        return data.startswith(olefile.MAGIC) and olefile.OleFileIO(io.BytesIO(data)).exists(_PROPERTIES_STREAM)
    except OSError, ValueError:
        return False


def parse_msg(data: bytes, depth: int) -> Message:
    """Parse a .msg file that is nested in `depth` other messages."""
    return _read_message_storage(olefile.OleFileIO(io.BytesIO(data)), [], depth)


def parse_tnef(data: bytes) -> Message:
    """Parse a winmail.dat file, in the Transport Neutral Encapsulation Format."""
    properties = _Properties()
    attachments: list[_Properties] = []
    for is_attachment, attribute_id, value in _iterate_tnef_attributes(data):
        if attribute_id == _TNEF_ATTACHMENT_START:
            attachments.append(_Properties(charset=properties.get_charset(_PropertyId.CODE_PAGE)))
        target = attachments[-1] if is_attachment and attachments else properties
        if attribute_id in _TNEF_PROPERTY_LISTS:
            for property_id, property_type, property_data in _iterate_tnef_properties(value):
                target.add_value(property_id, property_type, property_data)
        elif attribute_id in _TNEF_ATTRIBUTES:
            target.values[_TNEF_ATTRIBUTES[attribute_id]] = value
    properties.charset = properties.get_charset(_PropertyId.CODE_PAGE)
    message = _build_message(properties, [])
    for attachment in attachments:
        _add_attachment(message, attachment)
    return message


def _build_message(properties: _Properties, recipients: list[_Properties]) -> Message:
    headers = {
        "From": _format_address(
            properties, _PropertyId.SENDER_NAME, _PropertyId.SENDER_SMTP_ADDRESS, _PropertyId.SENDER_ADDRESS
        ),
        "To": properties.get_text(_PropertyId.DISPLAY_TO),
        "Cc": properties.get_text(_PropertyId.DISPLAY_CC),
    }
    for recipient_type, header in _RECIPIENT_HEADERS.items():
        addresses = [
            _format_address(recipient, _PropertyId.DISPLAY_NAME, _PropertyId.SMTP_ADDRESS, _PropertyId.ADDRESS)
            for recipient in recipients
            if recipient.get_integer(_PropertyId.RECIPIENT_TYPE, 1) == recipient_type
        ]
        headers[header] = ", ".join(addresses) or headers.get(header, "")
    headers["Date"] = properties.get_time(_PropertyId.SUBMIT_TIME)
    headers["Subject"] = properties.get_text(_PropertyId.SUBJECT)
    headers["Start"] = properties.get_time(_PropertyId.START_TIME)
    headers["End"] = properties.get_time(_PropertyId.END_TIME)
    return Message(headers, [_convert_body(properties)])


def _format_address(properties: _Properties, name_id: int, *address_ids: int) -> str:
    name = properties.get_text(name_id)
    address = properties.get_text(*address_ids)
    return f"{name} <{address}>" if name and address and name != address else name or address


def _convert_body(properties: _Properties) -> FileText:
    if html := properties.get_bytes(_PropertyId.HTML_BODY):
        return convert_html(decode_text(html, properties.get_charset(_PropertyId.INTERNET_CODE_PAGE)).encode())
    text = properties.get_text(_PropertyId.TEXT_BODY)
    if compressed_body := properties.get_bytes(_PropertyId.RTF_BODY):
        rtf = compressed_rtf.decompress(compressed_body)
        if not text or b"\\fromtext" not in rtf[:200]:
            return convert_rtf(rtf)
    return FileText([(None, text)])


def _add_attachment(message: Message, attachment: _Properties) -> None:
    name = (
        attachment.get_text(_PropertyId.FILE_NAME, _PropertyId.SHORT_FILE_NAME, _PropertyId.DISPLAY_NAME)
        or "attachment"
    )
    if _PropertyId.ATTACHMENT_DATA in attachment.values:
        media_type = attachment.get_text(_PropertyId.MEDIA_TYPE) or None
        message.attachments.append(EmbeddedFile(name, media_type, attachment.get_bytes(_PropertyId.ATTACHMENT_DATA)))
    else:
        message.omissions.append(f"the attachment {name!r}, which is a link or an embedded object")


def _read_message_storage(file: olefile.OleFileIO[str], path: list[str], depth: int) -> Message:
    check_nesting_depth(depth)
    properties = _read_properties(file, path, header_bytes=24 if path else 32)
    properties.charset = properties.get_charset(_PropertyId.CODE_PAGE)
    storages = [entry for entry in file.listdir(streams=False, storages=True) if entry[:-1] == path]
    children = [(storage, _read_properties(file, storage, 8, properties.charset)) for storage in storages]
    message = _build_message(properties, [child for storage, child in children if storage[-1].startswith("__recip")])
    for storage, child in children:
        embedded_path = [*storage, _EMBEDDED_OBJECT_STORAGE]
        if file.exists("/".join([*embedded_path, _PROPERTIES_STREAM])):
            message.attached_messages.append(_read_message_storage(file, embedded_path, depth + 1))
        elif storage[-1].startswith("__attach"):
            _add_attachment(message, child)
    return message


def _read_properties(
    file: olefile.OleFileIO[str], path: list[str], header_bytes: int, charset: str | None = None
) -> _Properties:
    properties = _Properties(charset=charset)
    for *parent, name in file.listdir():
        if parent != path:
            continue
        if name == _PROPERTIES_STREAM:
            entries = file.openstream([*path, name]).read()[header_bytes:]
            for property_type, property_id, _, value in struct.iter_unpack("<HHI8s", entries[: len(entries) & ~15]):
                if property_type not in _VARIABLE_LENGTH_TYPES:
                    properties.add_value(property_id, property_type, value)
        elif name.startswith(_VALUE_STREAM_PREFIX):
            tag = name.removeprefix(_VALUE_STREAM_PREFIX)  # four hexadecimal digits each for the id and the type
            if len(tag) == 8:
                properties.add_value(int(tag[:4], 16), int(tag[4:], 16), file.openstream([*path, name]).read())
    return properties


def _iterate_tnef_attributes(data: bytes) -> Iterator[tuple[bool, int, bytes]]:
    """Yield whether each attribute belongs to an attachment, its id and its value."""
    offset = len(TNEF_SIGNATURE) + 2
    while offset + 9 < len(data):
        level, attribute_id, _, length = struct.unpack_from("<BHHI", data, offset)
        value, _checksum = struct.unpack_from(f"<{length}sH", data, offset + 9)
        yield level == 2, attribute_id, value
        offset += 9 + length + 2


def _iterate_tnef_properties(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield the id, the type and the value of each property."""
    stream = io.BytesIO(data)

    def read_integer() -> int:
        return int(struct.unpack("<I", stream.read(4))[0])

    def read_padded(length: int) -> bytes:
        return stream.read(length + -length % 4)[:length]

    for _ in range(read_integer()):
        flagged_type, property_id = struct.unpack("<HH", stream.read(4))
        if property_id >= _FIRST_NAMED_ID:
            stream.read(_GUID_BYTES)
            has_string_name = read_integer()
            name_length = read_integer()
            read_padded(name_length if has_string_name else 0)
        property_type = flagged_type & ~_MULTIPLE_VALUES_FLAG
        has_length = property_type in _VARIABLE_LENGTH_TYPES
        value_count = read_integer() if has_length or flagged_type & _MULTIPLE_VALUES_FLAG else 1
        for _ in range(min(value_count, len(data))):
            value = read_padded(read_integer() if has_length else _FIXED_LENGTHS.get(property_type, 4))
            yield property_id, property_type, value[_GUID_BYTES:] if property_type == _OBJECT_TYPE else value

"""E-mails in MIME and in Outlook's formats."""

import struct
from email.message import EmailMessage


def build_mail(body, *attachments):
    """Return a MIME message that has a plain text `body` and a part for each `File` in `attachments`."""
    message = EmailMessage()
    message["From"] = "billing@supplier.example"
    message["To"] = "payables@buyer.example"
    message["Subject"] = "Rechnung für März"
    message.set_content(body)
    for file in attachments:
        message.add_attachment(file.data, *file.media_type.split("/"), filename=file.name)
    return message


def build_msg_storage(properties, header_bytes=8, **children):
    """Return one storage of an .msg file. `properties` is by tag: the id and then the type."""
    storage = {f"__{name}": child for name, child in children.items()}
    table = bytes(header_bytes)
    for tag, value in properties.items():
        if isinstance(value, int):
            table += struct.pack("<IIQ", tag, 6, value)
        else:
            storage[f"__substg1.0_{tag:08X}"] = value.encode("utf-16-le") if isinstance(value, str) else value
    return storage | {"__properties_version1.0": table}


def build_tnef(*attributes):
    """Return a winmail.dat. Each of `attributes` is a level, an id and a value."""
    records = (
        struct.pack("<BHHI", level, attribute_id, 6, len(value)) + value + struct.pack("<H", sum(value) % 65536)
        for level, attribute_id, value in attributes
    )
    return bytes.fromhex("789f3e220100") + b"".join(records)


def build_tnef_properties(properties):
    """Return a list of MAPI properties of variable length, from their values by tag."""
    values = (
        struct.pack("<III", tag, 1, len(value)) + value + bytes(-len(value) % 4) for tag, value in properties.items()
    )
    return struct.pack("<I", len(properties)) + b"".join(values)

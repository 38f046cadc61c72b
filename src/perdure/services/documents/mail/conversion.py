"""Converts an e-mail to text and attachments. An attached message is quoted, and its attachments are extracted too."""

import re
import struct
from dataclasses import replace
from posixpath import splitext

from perdure.services.documents.formats import TNEF_SIGNATURE, Format, detect_file_type
from perdure.services.documents.mail import mime, outlook
from perdure.services.documents.mail.message import Message, check_nesting_depth
from perdure.services.documents.results import (
    EmbeddedFile,
    FileText,
    UnreadableFileError,
    build_parse_error,
)

MAX_ATTACHMENTS = 100


def convert_message(data: bytes) -> FileText:
    """Convert a MIME message, a mailbox, an Outlook .msg file or a winmail.dat."""
    attachments: list[EmbeddedFile] = []
    text = _format_message(_parse_message(data, 0), attachments, 0)
    return FileText(text.parts, text.omissions, attachments)


def _parse_message(data: bytes, depth: int) -> Message:
    check_nesting_depth(depth)
    try:
        if data.startswith(TNEF_SIGNATURE):
            return outlook.parse_tnef(data)
        if outlook.is_outlook_message(data):
            return outlook.parse_msg(data, depth)
        return mime.parse_mime(data, depth)
    except (struct.error, OSError, ValueError) as error:
        raise build_parse_error("e-mail", error) from None


def _format_message(message: Message, attachments: list[EmbeddedFile], depth: int) -> FileText:
    """Return the text of `message`, and add its files to `attachments`."""
    omissions = [*message.omissions, *(omission for body in message.bodies for omission in body.omissions)]
    attached_messages = list(message.attached_messages)
    attachment_names = []
    for attachment in message.attachments:
        if _is_message(attachment):
            try:
                attached_messages.append(_parse_message(attachment.data, depth + 1))
            except UnreadableFileError as error:
                omissions.append(f"the attached message {attachment.name!r}, which {error}")
            continue
        if len(attachments) == MAX_ATTACHMENTS:
            raise UnreadableFileError(f"has more than {MAX_ATTACHMENTS} attachments", "split it")
        attachment_names.append(_choose_name(attachment.name, attachments))
        # Without a media type, `File` derives a more specific one from the name.
        media_type = None if attachment.media_type == "application/octet-stream" else attachment.media_type
        attachments.append(replace(attachment, name=attachment_names[-1], media_type=media_type))

    headers = message.headers | {"Attachments": ", ".join(attachment_names)}
    blocks = ["\n".join(f"{name}: {' '.join(value.split())}" for name, value in headers.items() if value)]
    blocks += [text.strip() for body in message.bodies for _, text in body.parts]
    for attached_message in attached_messages:
        quoted_text = _format_message(attached_message, attachments, depth + 1)
        blocks += ["[Attached message]", quoted_text.parts[0][1], "[End of the attached message]"]
        omissions += quoted_text.omissions
    return FileText([(None, "\n\n".join(filter(None, blocks)))], omissions)


def _is_message(attachment: EmbeddedFile) -> bool:
    file_format = detect_file_type(attachment.data, splitext(attachment.name)[1].lower()).format
    return file_format in (Format.MAIL, Format.TNEF) or outlook.is_outlook_message(attachment.data)


def _choose_name(name: str, attachments: list[EmbeddedFile]) -> str:
    """Return `name` without a directory, and with a number if one of `attachments` already has it."""
    name = " ".join(re.split(r"[/\\]", name)[-1].split()) or "attachment"
    stem, suffix = splitext(name)
    used_names = {attachment.name for attachment in attachments}
    number = 1
    while name in used_names:
        number += 1
        name = f"{stem}-{number}{suffix}"
    return name

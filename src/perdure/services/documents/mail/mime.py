"""Parses a MIME message (.eml), or a mailbox of several."""

import email
import email.policy
import mimetypes
import re
from email.message import EmailMessage
from typing import cast

from perdure.services.documents.formats import decode_text
from perdure.services.documents.html import convert_html
from perdure.services.documents.mail.message import Message, check_nesting_depth
from perdure.services.documents.results import (
    EmbeddedFile,
    FileText,
)

_HEADER_NAMES = ("From", "Reply-To", "To", "Cc", "Bcc", "Date", "Subject")
_BODY_TYPES = ("text/plain", "text/html")
_ENCRYPTED_TYPES = ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime")
_SIGNATURE_TYPES = ("application/pkcs7-signature", "application/x-pkcs7-signature", "application/pgp-signature")
_MAILBOX_SEPARATOR = re.compile(rb"^From \S+ .*\d\d:\d\d.*\n", re.MULTILINE)


def parse_mime(data: bytes, depth: int) -> Message:
    """Parse a message that is nested in `depth` others. A mailbox becomes one message with the others attached."""
    data = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    sources = _MAILBOX_SEPARATOR.split(data)[1:] if _MAILBOX_SEPARATOR.match(data) else [data]
    messages = [
        _read_message(email.message_from_bytes(source, policy=email.policy.default), depth) for source in sources
    ]
    return messages[0] if len(messages) == 1 else Message(attached_messages=messages)


def _read_message(source: EmailMessage, depth: int) -> Message:
    check_nesting_depth(depth)
    message = Message({name: ", ".join(_read_headers(source, name)) for name in _HEADER_NAMES})
    _read_part(source, message, depth)
    return message


def _read_headers(source: EmailMessage, name: str) -> list[str]:
    """Return a header's values as they are written. Parsing them as addresses would drop any malformed one."""
    raw_values = [value for header, value in source.raw_items() if header.lower() == name.lower()]
    texts = [
        decode_text(value.encode("ascii", "surrogateescape"), source.get_content_charset()) for value in raw_values
    ]
    return [str(email.policy.default.header_fetch_parse("X-Unstructured", text)) for text in texts]


def _read_part(part: EmailMessage, message: Message, depth: int) -> None:
    """Add `part` and its descendants to `message`."""
    content_type = part.get_content_type()
    children = cast(list[EmailMessage], part.get_payload()) if part.is_multipart() else []
    if content_type in _ENCRYPTED_TYPES:
        message.omissions.append("content that is encrypted, or wrapped in a signature")
    elif content_type in _SIGNATURE_TYPES:
        message.omissions.append("a digital signature, which was not verified")
    elif content_type in ("message/rfc822", "message/global") and children:
        message.attached_messages.append(_read_attached_message(part, children[0], depth + 1))
    elif part.get_content_maintype() == "message" and children:  # such as the status of a failed delivery
        message.bodies += [FileText([(None, child.as_string())]) for child in children]
    elif content_type == "multipart/alternative" and children:
        _read_alternatives(children, message, depth)
    elif children:
        for child in children:
            _read_part(child, message, depth)
    else:
        _read_leaf(part, message)


def _read_attached_message(part: EmailMessage, child: EmailMessage, depth: int) -> Message:
    # The standard forbids base64 here, so the parser does not decode it. Some mail clients use it anyway.
    if part.get("Content-Transfer-Encoding", "").lower() == "base64" and not child.keys():
        child["Content-Transfer-Encoding"] = "base64"
        return parse_mime(cast(bytes, child.get_payload(decode=True)), depth)
    return _read_message(child, depth)


def _read_alternatives(alternatives: list[EmailMessage], message: Message, depth: int) -> None:
    """Keep the last alternative that has text, which mail clients display, and all attachments."""
    bodies: list[FileText] = []
    for alternative in alternatives:
        candidate = Message(
            attachments=message.attachments, attached_messages=message.attached_messages, omissions=message.omissions
        )
        _read_part(alternative, candidate, depth)
        if any(text.strip() for body in candidate.bodies for _, text in body.parts):
            bodies = candidate.bodies
    message.bodies += bodies


def _read_leaf(part: EmailMessage, message: Message) -> None:
    content_type = part.get_content_type()
    data = cast(bytes | None, part.get_payload(decode=True)) or b""
    name = part.get_filename()
    is_body_type = content_type in _BODY_TYPES or part.get_content_maintype() == "multipart"  # with no valid boundary
    if is_body_type and not name and not part.is_attachment():
        text = decode_text(data, part.get_content_charset())
        message.bodies.append(convert_html(text.encode()) if content_type == "text/html" else FileText([(None, text)]))
    else:
        content_id = str(part.get("Content-ID", "")).strip("<> ").partition("@")[0]
        name = name or f"{content_id or 'attachment'}{mimetypes.guess_extension(content_type) or ''}"
        charset = part.get_content_charset()
        media_type = f"{content_type}; charset={charset}" if charset else content_type
        message.attachments.append(EmbeddedFile(name, media_type, data))

"""Dispatches a ZIP or OLE container to the converter for the format that its entries indicate."""

import io
import zipfile

import anydoc
import olefile

from perdure.services.documents.formats import build_unsupported_error, detect_file_type
from perdure.services.documents.mail.conversion import convert_message
from perdure.services.documents.mail.outlook import is_outlook_message
from perdure.services.documents.office.conversion import convert_document
from perdure.services.documents.results import (
    FileText,
    UnreadableFileError,
    build_parse_error,
    build_password_error,
)


def convert_container(data: bytes) -> FileText:
    """Convert an Office document, an OpenDocument file or an Outlook message."""
    if is_outlook_message(data):
        return convert_message(data)
    document_format = anydoc.format_from_bytes(data)
    if document_format is None or document_format == "epub":
        raise _diagnose_container(data)
    return convert_document(data, document_format)


def _diagnose_container(data: bytes) -> UnreadableFileError:
    """Return the error for a container that is encrypted, damaged or not a supported document."""
    try:
        if data.startswith(b"PK"):
            zipfile.ZipFile(io.BytesIO(data)).close()
        elif olefile.OleFileIO(io.BytesIO(data)).exists("EncryptedPackage"):
            return build_password_error()
    except (zipfile.BadZipFile, OSError, ValueError) as error:
        return build_parse_error("Office file or archive", error)
    return build_unsupported_error(detect_file_type(data).media_type)

"""The subprocess that converts one file: `python -m perdure.services.documents.converter CONVERTER MAX_MEGABYTES`.

It reads the file from standard input, and writes a `FileText` or an `UnreadableFileError` to standard output as JSON.
"""

import base64
import json
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import asdict

from perdure.services.documents.results import (
    FileText,
    UnreadableFileError,
)

if sys.platform != "win32":
    import resource

# Converters are imported on demand, because importing all of them takes longer than most conversions.
_CONVERTERS = {
    "container": "containers:convert_container",
    "csv": "office.conversion:convert_csv",
    "html": "html:convert_html",
    "image": "images:convert_image",
    "mail": "mail.conversion:convert_message",
    "markdown": "markdown:convert_markdown",
    "mdx": "markdown:convert_mdx",
    "pdf": "pdf.conversion:convert_pdf",
    "pdf-pages": "pdf.rendering:render_pages",
    "rtf": "office.conversion:convert_rtf",
    "tnef": "mail.conversion:convert_message",
}


def convert_file(converter_name: str, data: bytes) -> FileText:
    """Convert `data` in this process, with no limit on memory or time."""
    convert: Callable[[bytes], FileText] = pkgutil.resolve_name(f"{__package__}.{_CONVERTERS[converter_name]}")
    return convert(data)


def main(converter_name: str, max_megabytes: str) -> None:
    """Limit the memory of this process, convert standard input, and print the result."""
    if sys.platform != "win32":
        max_bytes = int(max_megabytes) << 20
        resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))

    try:
        reply = asdict(convert_file(converter_name, sys.stdin.buffer.read()))
    except UnreadableFileError as error:
        reply = {"reason": error.reason, "remedy": error.remedy, "scanned_page_count": error.scanned_page_count}
    print(json.dumps(reply, default=lambda data: base64.b64encode(data).decode()))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Renders a scanned PDF, for a model that reads images but cannot be sent the PDF itself."""

from collections.abc import Iterator

import pypdfium2  # type: ignore[import-untyped]
from PIL import Image

from perdure.services.documents.images import MAX_SIDE, check_image_count, encode_pages
from perdure.services.documents.pdf.conversion import open_pdf
from perdure.services.documents.results import (
    FileText,
)


def render_pages(data: bytes) -> FileText:
    """Return the pages of a PDF as images, without text."""
    document = open_pdf(data)
    check_image_count(len(document))
    return FileText([], images=encode_pages(_iterate_page_images(document), is_photo=False))


def _iterate_page_images(document: pypdfium2.PdfDocument) -> Iterator[Image.Image]:
    for page in document:
        short_side, long_side = sorted(page.get_size())
        # A long page, such as a receipt, is rendered at a legible width and then tiled.
        scale = max(MAX_SIDE / long_side, MAX_SIDE / 2.5 / short_side)
        yield page.render(scale=scale).to_pil()
        page.close()

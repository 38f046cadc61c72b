"""Builds test documents, and converts and splits them as `knowledge add` does."""

import zipfile
from io import BytesIO

from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from perdure.memory.knowledge.chunking import chunk_blocks, parse_blocks
from perdure.memory.knowledge.loading import split_document
from perdure.services.documents.converter import convert_file
from perdure.services.documents.formats import detect_file_type


def read_passages(content, suffix, encoding=None):
    """Return the heading or page, and the text, of block passage of a file."""
    passage_blocks, _ = split_document(content if isinstance(content, bytes) else content.encode(), suffix, encoding)
    return [(block.heading or block.page, block.text) for block in passage_blocks]


def split_markdown(text):
    """Return the heading or page, and the text, of each passage of a `FileText`."""
    return [(block.heading or block.page, block.text) for block in chunk_blocks(parse_blocks(text, plain=False))]


def convert_in_process(data, suffix=""):
    """Convert a binary file or an e-mail in this process, which is faster than starting a converter."""
    return convert_file(detect_file_type(data, suffix).format, data)


def save_to_bytes(document):
    """Serialize a python-docx, python-pptx or openpyxl document."""
    output = BytesIO()
    document.save(output)
    return output.getvalue()


def replace_part(package, name, content):
    """Return a copy of the Office file `package` in which the part `name` has `content`."""
    output = BytesIO()
    with zipfile.ZipFile(BytesIO(package)) as source, zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as target:
        for part_name in source.namelist():
            target.writestr(part_name, content if part_name == name else source.read(part_name))
    return output.getvalue()


def build_pdf(*page_texts, password=None):
    """Return a PDF that has one line of text on each page."""
    writer = PdfWriter()
    font = _build_pdf_dictionary(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica")
    for text in page_texts:
        stream = DecodedStreamObject()
        stream.set_data(f"BT /F 12 Tf 50 700 Td ({text}) Tj ET".encode())
        page = writer.add_blank_page(600, 800)
        page.replace_contents(stream)
        page[NameObject("/Resources")] = _build_pdf_dictionary(Font=_build_pdf_dictionary(F=font))
    if password:
        writer.encrypt(password)

    output = BytesIO()
    writer.write(output)
    return output.getvalue()


def _build_pdf_dictionary(**entries):
    return DictionaryObject(
        {
            NameObject(f"/{key}"): NameObject(value) if isinstance(value, str) else value
            for key, value in entries.items()
        }
    )

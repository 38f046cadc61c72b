"""Normalizes an image for a model: upright, opaque, 8 bits per channel, and within the providers' size limits."""

import io
import math
from collections.abc import Iterable, Iterator

import pillow_heif
from PIL import ExifTags, Image, ImageOps, ImageStat, UnidentifiedImageError

from perdure.services.documents.results import (
    EmbeddedFile,
    FileText,
    UnreadableFileError,
    build_parse_error,
)

MAX_IMAGE_COUNT = 200  # pages or tiles of one file
MAX_PIXELS = 64_000_000  # in one page, as decoded
MAX_SIDE = 2000
_MAX_IMAGE_BYTES = 3_500_000  # the strictest major provider accepts 5 MB of base64
_MAX_TOTAL_BYTES = 100_000_000
_MAX_PNG_BYTES = 500_000
_MAX_ASPECT_RATIO = 2.5  # a longer image would be illegible if it were scaled to `MAX_SIDE`
_TILE_OVERLAP = 100  # pixels, so that a line of text on a boundary is complete in one of the tiles
_LIGHT_LUMINANCE = 200
_UPRIGHT_ORIENTATION = 1
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF values that swap width and height
_PROVIDER_FORMATS = {"PNG": "image/png", "JPEG": "image/jpeg", "WEBP": "image/webp"}
_PHOTO_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF")
_MULTI_PAGE_FORMATS = ("TIFF", "HEIF")
_FORMATS = (*_PROVIDER_FORMATS, "GIF", "TIFF", "BMP", "AVIF", "HEIF", "JPEG2000", "PPM")

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = None  # `MAX_PIXELS` is checked instead, after a JPEG's decoder has been set to scale it


def convert_image(data: bytes) -> FileText:
    """Return the pages or tiles of an image. An image that providers accept is not re-encoded."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if len(data) <= _MAX_IMAGE_BYTES and _is_accepted_unchanged(image):
                image.load()  # raises for a truncated file, which would make the provider refuse the whole request
                return FileText([], images=[EmbeddedFile("", _PROVIDER_FORMATS[image.format or ""], data)])
            is_animation = _has_several_frames(image) and image.format not in (*_MULTI_PAGE_FORMATS, "MPO")
            pages = (_normalize_page(page) for page in _iterate_pages(image))
            images = encode_pages(pages, is_photo=image.format in _PHOTO_FORMATS)
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = "its header is invalid" if isinstance(error, UnidentifiedImageError) else str(error)
        raise build_parse_error("image", cause) from None
    return FileText([], ["the animation after its first frame"] if is_animation else [], images=images)


def encode_pages(pages: Iterable[Image.Image], *, is_photo: bool) -> list[EmbeddedFile]:
    """Scale or tile each of `pages`, and encode the results."""
    images: list[EmbeddedFile] = []
    for page in pages:
        for tile in _split_into_tiles(page):
            images.append(_encode_image(tile, is_photo=is_photo))
            check_image_count(len(images))
            if sum(len(image.data) for image in images) > _MAX_TOTAL_BYTES:
                raise UnreadableFileError(f"has more than {_MAX_TOTAL_BYTES // 10**6} MB of images", "split it")
    return images


def check_image_count(image_count: int) -> None:
    """Raise `UnreadableFileError` if `image_count` exceeds `MAX_IMAGE_COUNT`."""
    if image_count > MAX_IMAGE_COUNT:
        raise UnreadableFileError(f"has more than {MAX_IMAGE_COUNT} pages or tiles", "split it")


def _is_accepted_unchanged(image: Image.Image) -> bool:
    return (
        image.format in _PROVIDER_FORMATS
        and max(image.size) <= MAX_SIDE
        and image.mode in ("RGB", "L", "P", "1")
        and not image.has_transparency_data
        and not _has_several_frames(image)
        and _get_orientation(image) == _UPRIGHT_ORIENTATION
    )


def _get_orientation(image: Image.Image) -> int:
    orientation: int = image.getexif().get(ExifTags.Base.Orientation, _UPRIGHT_ORIENTATION)
    return orientation


def _has_several_frames(image: Image.Image) -> bool:
    return bool(getattr(image, "is_animated", False))


def _iterate_pages(image: Image.Image) -> Iterator[Image.Image]:
    page_count = getattr(image, "n_frames", 1) if image.format in _MULTI_PAGE_FORMATS else 1
    check_image_count(page_count)
    for page_index in range(page_count):
        image.seek(page_index)
        is_thumbnail = image.format == "TIFF" and image.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1
        if is_thumbnail and page_index:
            continue
        image.draft(None, (MAX_SIDE, MAX_SIDE))
        if image.width * image.height > MAX_PIXELS:
            raise UnreadableFileError(f"is an image of more than {MAX_PIXELS // 10**6} megapixels", "scale it down")
        yield image


def _normalize_page(page: Image.Image) -> Image.Image:
    """Return `page` upright and opaque, with square pixels, in the mode L or RGB."""
    horizontal_dpi, vertical_dpi = map(float, page.info.get("dpi") or (1, 1))
    orientation = _get_orientation(page)
    if orientation != _UPRIGHT_ORIENTATION:  # `exif_transpose` would copy an upright page
        page = ImageOps.exif_transpose(page)

    if page.mode.startswith(("I", "F")):
        page = _reduce_bit_depth(page)
    elif page.has_transparency_data:
        page = _remove_transparency(page if page.mode == "RGBA" else page.convert("RGBA"))
    elif page.mode not in ("L", "RGB"):
        page = page.convert("L" if page.mode == "1" else "RGB")

    # A fax in standard mode has 204 by 98 dpi.
    dpi_ratio = horizontal_dpi / vertical_dpi if vertical_dpi > 0 else 1
    if not 1.2 < dpi_ratio < 4:
        return page
    if orientation in _TRANSPOSED_ORIENTATIONS:
        return page.resize((round(page.width * dpi_ratio), page.height))
    return page.resize((page.width, round(page.height * dpi_ratio)))


def _reduce_bit_depth(page: Image.Image) -> Image.Image:
    """Scale the values to 8 bits. Pillow's own conversion clips them, and many scanners use only 10 or 12 bits."""
    page = page.convert("F")
    minimum, maximum = page.getextrema()
    assert isinstance(minimum, float) and isinstance(maximum, float)
    black_level = min(minimum, 0)
    scale = 255 / (maximum - black_level or 1)
    return page.point(lambda value: (value - black_level) * scale).convert("L")


def _remove_transparency(page: Image.Image) -> Image.Image:
    """Put `page` on a background that contrasts with its opaque pixels."""
    alpha = page.getchannel("A")
    statistics = ImageStat.Stat(page.convert("L"), alpha)
    is_light = statistics.count[0] > 0 and statistics.mean[0] > _LIGHT_LUMINANCE
    background = Image.new("RGB", page.size, "dimgray" if is_light else "white")
    background.paste(page, mask=alpha)
    return background


def _split_into_tiles(page: Image.Image) -> Iterator[Image.Image]:
    short_side, long_side = sorted(page.size)
    is_elongated = long_side > short_side * _MAX_ASPECT_RATIO
    scale = min(1, MAX_SIDE / (short_side if is_elongated else long_side))
    if scale < 1:
        page = page.resize((round(page.width * scale), round(page.height * scale)), Image.Resampling.LANCZOS)

    length = max(page.size)
    step = MAX_SIDE - _TILE_OVERLAP
    tile_count = max(1, math.ceil((length - _TILE_OVERLAP) / step))
    check_image_count(tile_count)
    for start in range(0, tile_count * step, step):
        end = min(start + MAX_SIDE, length)
        yield page.crop((0, start, page.width, end) if page.height == length else (start, 0, end, page.height))


def _encode_image(image: Image.Image, *, is_photo: bool) -> EmbeddedFile:
    """Encode a photo as JPEG, and any other image as PNG unless that is too large."""
    image.info.clear()  # the color profile may be that of the original mode
    if not is_photo:
        png_buffer = io.BytesIO()
        image.save(png_buffer, "PNG", compress_level=3)
        if png_buffer.tell() <= _MAX_PNG_BYTES:
            return EmbeddedFile("", "image/png", png_buffer.getvalue())

    jpeg_buffer = io.BytesIO()
    image.save(jpeg_buffer, "JPEG", quality=85)
    return EmbeddedFile("", "image/jpeg", jpeg_buffer.getvalue())

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from perdure.services.documents import images
from perdure.services.documents.formats import detect_file_type
from perdure.services.documents.reader import read_file
from perdure.services.documents.results import UnreadableFileError
from tests.support.documents import convert_in_process


def encode_image(image, image_format, **options):
    output = io.BytesIO()
    image.save(output, image_format, **options)
    return output.getvalue()


def convert_to_images(data):
    return [Image.open(io.BytesIO(image.data)) for image in convert_in_process(data).images]


def build_page(size=(64, 32)):
    """Return a white page whose top left quarter is black."""
    page = Image.new("L", size, 255)
    page.paste(0, (0, 0, size[0] // 2, size[1] // 2))
    return page


def find_dark_quarters(image):
    """Return the indexes of the dark quarters, in reading order."""
    pixels = np.asarray(image.convert("L").resize((2, 2), Image.Resampling.BOX)).flatten()
    return [index for index, level in enumerate(pixels) if level < 128]


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [
        *(("TIFF", mode) for mode in ("1", "L", "P", "CMYK", "RGBA", "F", "I")),
        *(("PNG", mode) for mode in ("1", "LA", "P")),
        *((image_format, "RGB") for image_format in ("HEIF", "AVIF", "WEBP", "BMP", "GIF", "JPEG2000", "PPM")),
        ("JPEG", "CMYK"),
    ],
)
def test_every_format_and_mode_is_converted_to_one_that_providers_accept(image_format, mode):
    [image] = convert_to_images(encode_image(build_page().convert(mode), image_format))
    assert image.format in ("PNG", "JPEG", "WEBP")
    assert image.mode in ("1", "L", "P", "RGB")
    assert find_dark_quarters(image) == [0]


@pytest.mark.parametrize(("image_format", "data_type"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
@pytest.mark.parametrize(("ink", "paper"), [(8000, 60000), (300, 4000)])
def test_a_16_bit_scan_keeps_its_contrast(image_format, data_type, ink, paper):
    pixels = np.where(np.asarray(build_page()) == 0, ink, paper).astype(data_type)
    [image] = convert_to_images(encode_image(Image.fromarray(pixels), image_format))
    assert find_dark_quarters(image) == [0]


@pytest.mark.parametrize("ink", ["black", "white"])
def test_text_on_a_transparent_background_stays_visible(ink):
    page = Image.new("RGBA", (64, 32), ink)
    page.putalpha(build_page().point(lambda level: 255 - level))
    [image] = convert_to_images(encode_image(page, "PNG"))
    min_level, max_level = image.convert("L").getextrema()
    assert max_level - min_level > 128


@pytest.mark.parametrize("image_format", ["JPEG", "HEIF", "AVIF", "TIFF", "PNG", "WEBP"])
def test_a_rotated_photo_is_turned_upright_once(image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    [image] = convert_to_images(encode_image(build_page().convert("RGB"), image_format, exif=exif.tobytes()))
    assert image.size == (32, 64)
    assert find_dark_quarters(image) == [1]
    assert ExifTags.Base.Orientation not in image.getexif()


def test_every_page_of_a_fax_is_read_with_square_pixels():
    pages = [build_page((1728, 900)).convert("1").rotate(angle) for angle in (0, 180, 0)]
    fax = encode_image(pages[0], "TIFF", save_all=True, append_images=pages[1:], compression="group3", dpi=(204, 98))
    page_images = convert_to_images(fax)
    assert [find_dark_quarters(page) for page in page_images] == [[0], [3], [0]]
    assert page_images[0].size == (1728, 1873)


@pytest.mark.parametrize("is_wide", [False, True])
def test_a_long_screenshot_is_split_into_overlapping_tiles_at_full_size(is_wide):
    row_numbers = np.arange(11_000)
    rows = np.stack([row_numbers // 256, row_numbers % 256, row_numbers * 0], axis=1).astype("uint8")
    pixels = np.repeat(rows[:, None], 1280, axis=1)
    tiles = convert_to_images(encode_image(Image.fromarray(pixels.swapaxes(0, 1) if is_wide else pixels), "PNG"))
    arrays = [np.asarray(tile, int).swapaxes(0, 1) if is_wide else np.asarray(tile, int) for tile in tiles]
    row_ranges = [tuple(array[[0, -1], 0, 0] * 256 + array[[0, -1], 0, 1]) for array in arrays]
    assert row_ranges == [(0, 1999), (1900, 3899), (3800, 5799), (5700, 7699), (7600, 9599), (9500, 10_999)]
    assert {array.shape[1] for array in arrays} == {1280}


def test_a_transparent_image_at_the_pixel_limit_fits_in_a_converters_memory():
    data = encode_image(Image.new("RGBA", (8000, 8000), "red"), "PNG", compress_level=1)
    assert len(read_file(data, detect_file_type(data)).images) == 1


def test_the_later_frames_of_an_animation_are_reported():
    result = convert_in_process(
        encode_image(build_page(), "GIF", save_all=True, append_images=[build_page().rotate(180)])
    )
    assert len(result.images) == 1
    assert result.omissions == ["the animation after its first frame"]


def test_a_jpeg_over_the_pixel_limit_is_scaled_while_it_is_decoded(monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 5_000_000)
    [image] = convert_to_images(encode_image(build_page((4200, 4200)), "JPEG"))
    assert image.size == (2000, 2000)


@pytest.mark.parametrize(
    ("build_file", "message"),
    [
        (lambda: encode_image(Image.new("1", (9000, 9000)), "PNG"), "more than 64 megapixels"),
        (lambda: encode_image(Image.new("1", (8, 500_000)), "PNG"), "more than 200 pages or tiles"),
        (
            lambda: encode_image(build_page(), "TIFF", save_all=True, append_images=[build_page()] * 200),
            "more than 200 pages",
        ),
        (lambda: encode_image(Image.effect_noise((200, 200), 50), "JPEG")[:3000], "not a readable image"),
    ],
)
def test_an_image_that_is_over_a_limit_or_truncated_is_rejected(build_file, message):
    with pytest.raises(UnreadableFileError, match=message):
        convert_in_process(build_file())

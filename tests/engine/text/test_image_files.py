"""A file gives the tower what a person sees in it."""

import numpy as np
import pytest
from PIL import Image

from paley.errors import InvalidRequest
from paley.messages import ImageFormat
from paley.text.images import processor_of
from tests.sighted import file_of, picture

PLAIN = {"do_resize": False, "do_rescale": False, "do_normalize": False}


@pytest.fixture(scope="module")
def seen():
    processor = processor_of(ImageFormat({"model_type": "gemma3"}, PLAIN, 256))
    return lambda data: processor.arrays(data)["pixel_values"][0].transpose(1, 2, 0)


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (5, 3), (3, 1), (20, 9)])
@pytest.mark.parametrize(("format", "settings"), [("PNG", {}), ("WEBP", {"lossless": True})])
def test_pixels_are_kept(seen, size, format, settings):
    image = picture(0, *size)
    assert np.array_equal(seen(file_of(image, format, **settings)), np.asarray(image))


def test_a_photo_is_turned_upright(seen):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    assert np.array_equal(seen(file_of(picture(0), exif=exif)), np.rot90(np.asarray(picture(0)), -1))


@pytest.mark.parametrize(
    ("image", "format", "colour"),
    [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 127)), "PNG", (128, 128, 128)),
        (Image.new("I;16", (8, 8), 100 * 257), "PNG", (100, 100, 100)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("RGB", (8, 8), "blue"), "GIF", (0, 0, 255)),
    ],
)
def test_each_mode_gives_its_colour(seen, image, format, colour):
    assert np.abs(seen(file_of(image, format))[4, 4].astype(int) - colour).max() <= 1


def test_other_types_and_damaged_files_are_refused(seen):
    with pytest.raises(InvalidRequest, match="not a file of the types PNG"):
        seen(file_of(picture(0), "TIFF"))
    with pytest.raises(InvalidRequest, match="cannot be read"):
        seen(file_of(picture(0))[:2000])

"""From an image's file to its tower's inputs, and to the text that stands for it in a prompt. It needs no PyTorch."""

import copy
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from PIL import Image, ImageOps

from paley.errors import InvalidRequest, LoadError
from paley.messages import ImageFormat

FILE_TYPES = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 2**26

Arrays = Mapping[str, Any]
Spell = Callable[[int], str]  # a token's text


class Placeholder(NamedTuple):
    text: str
    rows: int  # its tokens that take the tower's embeddings
    grid: tuple[int, int] | None = None  # see `messages.Image`


def open_image(data: bytes) -> Image.Image:
    """Reads only the header."""
    too_large = InvalidRequest(f"an image may have at most {MAX_PIXELS} pixels", "messages")
    try:
        image = Image.open(io.BytesIO(data), formats=FILE_TYPES)
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError):
        raise InvalidRequest(f"an image is not a file of the types {', '.join(FILE_TYPES)}", "messages") from None
    if image.width * image.height > MAX_PIXELS:
        raise too_large
    return image


def _as_seen(image: Image.Image) -> Image.Image:
    """Upright, and on white where it is transparent: a diagram's black lines would vanish on black."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip to white
        image = image.point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


class Processor(ABC):
    """transformers' Pillow processor makes the arrays, whether or not torchvision is installed."""

    library_class: ClassVar[str]

    def __init__(self, format: ImageFormat) -> None:
        import transformers

        self.format = format
        self.config: Any = transformers.AutoConfig.for_model(**copy.deepcopy(format.config))
        self.token: int = self.config.image_token_id
        settings = {**copy.deepcopy(format.settings), **self.fixed_settings()}
        self.library = getattr(transformers, self.library_class).from_dict(settings)

    @staticmethod
    def whole_rows(config: Mapping[str, Any], settings: Mapping[str, Any]) -> int:
        """See `ImageFormat`."""
        return 0

    @property
    def marker(self) -> int:
        """The token that the chat template prints for an image."""
        return self.token

    def fixed_settings(self) -> dict[str, Any]:
        return {}

    def check(self, asked: Mapping[str, Any]) -> None:
        """Raise `LoadError` unless the library knows these settings, and can work with them."""
        known = self.library.valid_kwargs.__annotations__.keys() - self.fixed_settings().keys()
        if unknown := sorted(asked.keys() - known):
            raise LoadError(f"--mm-processor-kwargs cannot set {unknown[0]} for this model")
        try:
            self.library([Image.new("RGB", (64, 64))], return_tensors="np")
        except (KeyError, TypeError, ValueError) as error:
            raise LoadError(f"--mm-processor-kwargs: {error}") from None

    def arrays(self, data: bytes) -> Arrays:
        image = open_image(data)
        try:
            return self.library([_as_seen(image)], return_tensors="np")
        except Exception as error:  # Pillow has errors of many types for a damaged file
            raise InvalidRequest(f"an image cannot be read: {error!s:.200}", "messages") from error

    def frame(self, spell: Spell) -> tuple[str, str]:
        """What the chat template prints around the marker."""
        return "", ""

    @abstractmethod
    def placeholder(self, arrays: Arrays, spell: Spell) -> Placeholder:
        """What takes the place of the marker."""


class Idefics3(Processor):
    """Tiles, row by row, and then the whole image."""

    library_class = "Idefics3ImageProcessorPil"

    def fixed_settings(self) -> dict[str, Any]:
        return {"return_row_col_info": True}

    def placeholder(self, arrays: Arrays, spell: Spell) -> Placeholder:
        vision, border = self.config.vision_config, "<fake_token_around_image>"
        size = (vision.image_size // vision.patch_size) ** 2 // self.config.scale_factor**2
        height, width = (int(arrays[key][0][0]) for key in ("rows", "cols"))
        tile = spell(self.token) * size
        lines = (
            "".join(f"{border}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(width)) + "\n"
            for row in range(height)
        )
        tiles = "".join(lines) + "\n" if height else ""
        return Placeholder(f"{tiles}{border}<global-img>{tile}{border}", (height * width + 1) * size)


class Qwen(Processor):
    library_class = "Qwen2VLImageProcessorPil"

    def frame(self, spell: Spell) -> tuple[str, str]:
        return spell(self.config.vision_start_token_id), spell(self.config.vision_end_token_id)

    def placeholder(self, arrays: Arrays, spell: Spell) -> Placeholder:
        height, width = (int(patches) // self.library.merge_size for patches in arrays["image_grid_thw"][0][1:])
        return Placeholder(spell(self.token) * (height * width), height * width, (height, width))


class Gemma3(Processor):
    library_class = "Gemma3ImageProcessorPil"

    @staticmethod
    def whole_rows(config: Mapping[str, Any], settings: Mapping[str, Any]) -> int:
        return config.get("mm_tokens_per_image", 256)

    @property
    def marker(self) -> int:
        return self.config.boi_token_index

    def fixed_settings(self) -> dict[str, Any]:
        return {"do_pan_and_scan": False}

    def placeholder(self, arrays: Arrays, spell: Spell) -> Placeholder:
        rows = self.format.whole_rows
        image = spell(self.marker) + spell(self.token) * rows + spell(self.config.eoi_token_index)
        return Placeholder(f"\n\n{image}\n\n", rows)


class Gemma4(Processor):
    library_class = "Gemma4ImageProcessorPil"

    @staticmethod
    def whole_rows(config: Mapping[str, Any], settings: Mapping[str, Any]) -> int:
        both_ways = config["text_config"].get("use_bidirectional_attention") == "vision"
        return settings.get("max_soft_tokens", 280) if both_ways else 0

    def placeholder(self, arrays: Arrays, spell: Spell) -> Placeholder:
        rows = int(arrays["num_soft_tokens_per_image"][0])
        opening, closing = spell(self.config.boi_token_id), spell(self.config.eoi_token_id)
        return Placeholder(opening + spell(self.token) * rows + closing, rows)


class Mistral3(Processor):
    library_class = "PixtralImageProcessorPil"

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.config.vision_config.patch_size * self.config.spatial_merge_size

    def fixed_settings(self) -> dict[str, Any]:
        return {"patch_size": {"height": self.token_side, "width": self.token_side}}

    def placeholder(self, arrays: Arrays, spell: Spell) -> Placeholder:
        height, width = (int(pixels) // self.token_side for pixels in arrays["image_sizes"][0])
        return Placeholder("[IMG_BREAK]".join([spell(self.token) * width] * height) + "[IMG_END]", height * width)


PROCESSORS: dict[str, type[Processor]] = {  # by the wrapper's model_type
    "idefics3": Idefics3,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "mistral3": Mistral3,
}


def processor_of(format: ImageFormat) -> Processor:
    return PROCESSORS[format.config["model_type"]](format)

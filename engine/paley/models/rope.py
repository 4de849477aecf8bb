"""Rotary position embeddings: from a config's scaling to the tables that attention takes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from paley.errors import LoadError
from paley.models.config import Config
from paley_kernels.operands import Rope


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Tensor  # float32 [rotated width / 2]
    gain: float = 1.0
    reach: int = 0  # positions that the scaling covers, where that may exceed the config's own limit
    short_length: int | None = None  # longrope: a longer context takes `long_frequencies`
    long_frequencies: Tensor | None = None
    interleaved: bool = False  # a pair is two neighbours, and not one value of each half

    def tables(self, length: int, device: torch.device) -> Rope:
        angles = self.angles(length, device)
        cos, sin = angles.cos() * self.gain, angles.sin() * self.gain
        if self.interleaved:
            return Rope(cos.repeat_interleave(2, dim=1), torch.stack([-sin, sin], dim=2).flatten(1), interleaved=True)
        return Rope(torch.cat([cos, cos], dim=1), torch.cat([-sin, sin], dim=1))

    def angles(self, length: int, device: torch.device) -> Tensor:
        """In float32, as in training: at far positions the exact angle is not the one that the model learnt."""
        frequencies = self.frequencies
        if self.long_frequencies is not None and length > (self.short_length or 0):
            frequencies = self.long_frequencies
        return torch.arange(length, dtype=torch.float32, device=device)[:, None] * frequencies.to(device)


class QueryGrowth(NamedTuple):
    """Queries are scaled by `1 + rate * ln(1 + position // period)`."""

    rate: float
    period: int

    def gains(self, length: int, device: torch.device) -> Tensor:
        return 1 + self.rate * (torch.arange(length, device=device) // self.period).float().log1p()


class RopeTables:
    """A model's tables. Layers hold them while they are still empty, since memory decides their length later."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.length = 0
        self._spare_rows = 0
        self._ropes: dict[Rotary, Rope] = {}
        self._gains: dict[QueryGrowth, Tensor] = {}

    def __iter__(self) -> Iterator[Rope]:
        return iter(self._ropes.values())

    def of(self, rotary: Rotary) -> Rope:
        if rotary not in self._ropes:
            self._ropes[rotary] = rotary.tables(self.length, self.device)
        return self._ropes[rotary]

    def gains(self, growth: QueryGrowth) -> Tensor:
        if growth not in self._gains:
            self._gains[growth] = growth.gains(self.length, self.device)
        return self._gains[growth]

    @property
    def short_length(self) -> int | None:
        return min((rotary.short_length for rotary in self._ropes if rotary.short_length), default=None)

    @property
    def position_bytes(self) -> int:
        return torch.float32.itemsize * (sum(2 * rope.width for rope in self._ropes.values()) + len(self._gains))

    @torch.inference_mode()
    def resize(self, length: int, spare_rows: int = 0) -> None:
        """Spare rows follow the last position. A step may write the angles of an image's tokens there."""
        if length == self.length and spare_rows <= self._spare_rows:
            return
        self.length = length
        self._spare_rows = spare_rows
        for rotary, rope in self._ropes.items():
            tables = rotary.tables(length, self.device)
            for held, table in ((rope.cos, tables.cos), (rope.sin, tables.sin)):
                held.set_(pad(table, (0, 0, 0, spare_rows)) if spare_rows else table)  # type: ignore[call-overload]
        for growth, gains in self._gains.items():
            gains.set_(growth.gains(length, self.device))  # type: ignore[call-overload]


def geometric_frequencies(theta: float, width: int) -> Tensor:
    return 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)


def rope_settings(config: Config) -> Config:
    """transformers 5 keeps them in `rope_parameters`; version 4 in `rope_scaling` and at the top level."""
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if nested := [key for key, value in section.values.items() if isinstance(value, dict)]:
        raise section.not_native(nested[0])
    limit = config.size("max_position_embeddings")
    settings = section.with_defaults(
        rope_type=section.get("type") or "default",
        rope_theta=config.get("rope_theta"),
        partial_rotary_factor=config.get("partial_rotary_factor"),
    )
    original = config.optional_size("original_max_position_embeddings")
    original = original or section.size("original_max_position_embeddings", limit)
    return Config({**settings.values, "original_max_position_embeddings": original, "max_position_embeddings": limit})


def read_rotary(settings: Config, head_size: int, *, partial: bool = False) -> Rotary:
    """`partial` says whether the architecture can rotate just a part of each head."""
    fraction = settings.number("partial_rotary_factor", 1.0)
    if settings.get("rope_type") == "proportional":  # all of a head is paired, and the slower pairs do not turn
        frequencies = geometric_frequencies(settings.number("rope_theta"), head_size) / settings.number("factor", 1.0)
        frequencies[int(fraction * head_size // 2) :] = 0
        return Rotary(frequencies)
    if fraction != 1 and not partial:
        raise settings.not_native("partial_rotary_factor")
    width = int(head_size * fraction)
    if width % 2 or not 0 < width <= head_size:
        raise LoadError(f"RoPE cannot turn {width} of a head's {head_size} values: see partial_rotary_factor, head_dim")
    return settings.choice("rope_type", SCALINGS)(settings, geometric_frequencies(settings.number("rope_theta"), width))


def _unscaled(settings: Config, base: Tensor) -> Rotary:
    return Rotary(base)


def _linear(settings: Config, base: Tensor) -> Rotary:
    return Rotary(base / settings.number("factor"))


def _llama3(settings: Config, base: Tensor) -> Rotary:
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    turns = base * settings.size("original_max_position_embeddings") / (2 * math.pi)
    kept = ((turns - low) / (high - low)).clamp(0, 1) if high > low else (turns >= low).float()
    return Rotary(torch.lerp(base / settings.number("factor"), base, kept))


def yarn_magnitude(settings: Config, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(_stretch(settings), 1))


def _yarn(settings: Config, base: Tensor) -> Rotary:
    original, factor, width = settings.size("original_max_position_embeddings"), _stretch(settings), 2 * len(base)

    def pair_that_turns(times: float) -> float:
        return width * math.log(original / (2 * math.pi * times)) / (2 * math.log(settings.number("rope_theta")))

    first, last = pair_that_turns(settings.number("beta_fast", 32)), pair_that_turns(settings.number("beta_slow", 1))
    if settings.with_defaults(truncate=True).flag("truncate"):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    stretched = ((torch.arange(len(base)) - first) / (last - first or 0.001)).clamp(0, 1)
    gain = yarn_magnitude(settings, 1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        gain = yarn_magnitude(settings, settings.number("mscale"))
        gain /= yarn_magnitude(settings, settings.number("mscale_all_dim"))
    frequencies = torch.lerp(base, base / factor, stretched)
    return Rotary(frequencies, settings.number("attention_factor", gain), reach=int(original * factor))


def _longrope(settings: Config, base: Tensor) -> Rotary:
    original = settings.size("original_max_position_embeddings")
    gain = math.sqrt(1 + math.log(max(_stretch(settings), 1)) / math.log(original))
    short, long = (base / torch.tensor(settings.numbers(key, len(base))) for key in ("short_factor", "long_factor"))
    return Rotary(short, settings.number("attention_factor", gain), short_length=original, long_frequencies=long)


def _custom_wavelengths(settings: Config, base: Tensor) -> Rotary:
    try:
        wavelengths = [float(entry) for entry in settings.items("wavelengths")]  # "inf" is a pair that does not turn
    except (TypeError, ValueError):
        wavelengths = []
    if len(wavelengths) != len(base) or not all(wavelength > 0 for wavelength in wavelengths):
        raise LoadError(f"the config's wavelengths must be a list of {len(base)} positive numbers")
    return Rotary(2 * math.pi / torch.tensor(wavelengths))


def _stretch(settings: Config) -> float:
    ratio = settings.size("max_position_embeddings") / settings.size("original_max_position_embeddings")
    return settings.number("factor", ratio)


SCALINGS: dict[str, Callable[[Config, Tensor], Rotary]] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # it starts to rescale only past max_position_embeddings, where no request goes
    "mrope": _unscaled,  # its sections differ only for the patches of images
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "custom_wavelengths": _custom_wavelengths,
}

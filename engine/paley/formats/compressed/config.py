"""A checkpoint's `quantization_config`. Paley reads it itself: the library rejects what its older releases wrote."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from paley.errors import LoadError
from paley.formats.compressed.spellings import all_spellings, by_root

# Each format, with the number types and widths that it can hold. None is any.
FORMATS: dict[str, tuple[str | None, int | None]] = {
    "pack-quantized": ("int", None),
    "int-quantized": ("int", None),
    "float-quantized": ("float", 8),
    "naive-quantized": (None, None),
    "nvfp4-pack-quantized": ("float", 4),
    "mxfp4-pack-quantized": ("float", 4),
    "mxfp6-pack-quantized": ("float", 6),
    "mxfp8-quantized": ("float", 8),
    "dense": (None, None),
    "fakequant": (None, None),
}
ONLINE_LOCATIONS = ("input", "output", "q_attn", "k_cache")
FUSED_LOCATIONS = ("weight_input", "weight_output")
TOP_KEYS = (
    *("quant_method", "version", "format", "config_groups", "ignore", "kv_cache_scheme", "transform_config"),
    *("sparsity_config", "quantization_status", "global_compression_ratio", "run_compressed", "dequantize"),
)
NUMBER_KEYS = (
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic", "actorder"),
    *("scale_dtype", "zp_dtype"),
)


@dataclass(frozen=True)
class Numbers:
    """How one kind of value is quantized."""

    setting: str  # where the config says so
    type: str
    bits: int
    symmetric: bool
    strategy: str
    group: int | None
    block: tuple[int, int] | None
    dynamic: bool | str
    ordered: bool  # columns belong to groups by `weight_g_idx`
    scale_dtype: str | None

    @property
    def name(self) -> str:
        if self.type == "int":
            return f"int{self.bits}"
        family = "nv" if self.strategy == "tensor_group" else "mx" if self.scale_dtype == "uint8" else ""
        return f"{family}fp{self.bits}"


@dataclass(frozen=True)
class Scheme:
    weights: Numbers | None = None
    inputs: Numbers | None = None
    outputs: Numbers | None = None


@dataclass(frozen=True)
class Transform:
    """One entry of a transform group's `apply` that runs with the model, and is not fused into the weights."""

    group: str
    type: str
    block: int | None
    permuted: bool
    location: str
    inverse: bool
    targets: Sequence[str]
    ignore: Sequence[str]

    def applies(self, module: str, class_name: str | None) -> bool:
        names = by_root(module)
        targeted = any(matches(self.targets, name, class_name) for name in names)
        return targeted and not any(matches(self.ignore, name, class_name) for name in names)


class Match(IntEnum):
    """How a config speaks of a module. The lower ones win."""

    IGNORED = 0
    BY_NAME = 1
    BY_REGEX = 2
    BY_CLASS = 3
    NONE = 4


def matches(patterns: Collection[str], module: str, class_name: str | None) -> bool:
    """A pattern is a module's whole name, `re:` and a regex for its start, or the name of its class."""
    return any(re.match(p[3:], module) if p.startswith("re:") else p in (module, class_name) for p in patterns)


class Config:
    def __init__(self, raw: Mapping[str, Any]) -> None:
        try:
            self._read(raw)
        except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
            raise LoadError(f"quantization_config is malformed: {type(error).__name__}: {error}") from None

    def target(self, module: str, class_name: str | None, quantized: bool | None = None) -> str | None:
        """The pattern that decides this module's scheme, under any spelling of its name.

        `quantized` says whether its weights are stored so, which rules out the spellings that its writer did not use.
        """
        stored, *others = (self._match(name, class_name) for name in all_spellings(module))
        readings = [stored, *(reading for reading in others if reading[0] is not Match.NONE)]
        fitting = [(how, target) for how, target in readings if bool(self._scheme(target).weights) == quantized]
        return min(fitting or readings, key=lambda reading: reading[0])[1]

    def scheme(self, module: str, class_name: str | None, quantized: bool | None = None) -> Scheme:
        return self._scheme(self.target(module, class_name, quantized))

    def _scheme(self, target: str | None) -> Scheme:
        return Scheme() if target is None else self.schemes[target]

    def _match(self, name: str, class_name: str | None) -> tuple[Match, str | None]:
        if name in self._ignored_names or matches(self._ignore, name, class_name):
            return Match.IGNORED, None
        if name in self.schemes:
            return Match.BY_NAME, name
        if regex := next((pattern for pattern in self._regexes if matches([pattern], name, None)), None):
            return Match.BY_REGEX, regex
        return (Match.BY_CLASS, class_name) if class_name in self.schemes else (Match.NONE, None)

    def _read(self, raw: Mapping[str, Any]) -> None:
        _refuse_unknown(raw, TOP_KEYS, "quantization_config")
        if (sparse := (raw.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise LoadError(f"the sparse format {sparse} is not supported")
        top_format = raw.get("format") or "dense"
        _require(top_format, (*FORMATS, "mixed-precision"), "quantization_config.format")
        self.version = tuple(int(part) for part in re.findall(r"\d+", str(raw.get("version") or ""))[:2])
        self.schemes: dict[str, Scheme] = {}
        for name, group in (raw.get("config_groups") or {}).items():
            scheme = _scheme(group, top_format, f"config_groups.{name}")
            self.schemes.update(dict.fromkeys(_patterns(group["targets"]), scheme))
        self._regexes = sorted(pattern for pattern in self.schemes if pattern.startswith("re:"))
        # A mixture of experts can list many thousands of names.
        ignore = _patterns(raw.get("ignore"))
        self._ignored_names = set(ignore)
        self._ignore = [pattern for pattern in ignore if pattern.startswith("re:") or "." not in pattern]
        self.cache = _numbers(raw.get("kv_cache_scheme"), "kv_cache_scheme")
        transforms = raw.get("transform_config") or {}
        _refuse_unknown(transforms, ("config_groups",), "transform_config")
        groups = transforms.get("config_groups") or {}
        self.transforms = [transform for name, group in groups.items() for transform in _transforms(name, group)]


def _scheme(group: Mapping[str, Any], top_format: str, setting: str) -> Scheme:
    keys = ("weights", "input_activations", "output_activations")
    _refuse_unknown(group, ("targets", "format", *keys), setting)
    name = group.get("format") or ("dense" if top_format == "mixed-precision" else top_format)
    _require(name, FORMATS, f"{setting}.format")
    scheme = Scheme(*(_numbers(group.get(key), f"{setting}.{key}") for key in keys))
    if weights := scheme.weights:
        _require(
            weights.strategy, ("tensor", "channel", "group", "tensor_group", "block"), f"{weights.setting}.strategy"
        )
        _require(weights.dynamic, (False,), f"{weights.setting}.dynamic")
        number_type, bits = FORMATS[name]
        if number_type not in (None, weights.type) or bits not in (None, weights.bits):
            raise LoadError(f"{setting}: the format {name} cannot hold {weights.name} weights")
    return scheme


def _numbers(raw: Mapping[str, Any] | None, setting: str) -> Numbers | None:
    if not raw:
        return None
    raw = {key: value for key, value in raw.items() if value is not None and not key.startswith("observer")}
    number_type, bits, group = str(raw.get("type", "int")).lower(), raw.get("num_bits", 8), raw.get("group_size")
    _require(number_type, ("int", "float"), f"{setting}.type")
    _refuse_unknown(raw, NUMBER_KEYS, setting)
    _require(bits, range(1, 9) if number_type == "int" else (4, 6, 8), f"{setting}.num_bits")
    _require(raw.get("actorder", False), (False, True, "group", "dynamic", "weight", "static"), f"{setting}.actorder")
    _require(raw.get("dynamic", False), (False, True, "local"), f"{setting}.dynamic")
    _require(raw.get("symmetric", True), (False, True), f"{setting}.symmetric")
    strategy = str(raw.get("strategy", "tensor" if group is None else "channel" if group == -1 else "group")).lower()
    block = None
    if strategy == "block":
        sides = raw["block_structure"]
        rows, columns = map(int, sides.split("x")) if isinstance(sides, str) else sides
        block = (_positive(rows, f"{setting}.block_structure"), _positive(columns, f"{setting}.block_structure"))
    return Numbers(
        setting=setting,
        type=number_type,
        bits=int(bits),
        symmetric=raw.get("symmetric", True),
        strategy=strategy,
        group=_positive(group, f"{setting}.group_size") if strategy in ("group", "tensor_group") else None,
        block=block,
        dynamic=raw.get("dynamic", False),
        ordered=raw.get("actorder") in (True, "group", "dynamic"),
        scale_dtype=raw.get("scale_dtype", "").removeprefix("torch.") or None,
    )


def _transforms(name: str, group: Mapping[str, Any]) -> list[Transform]:
    setting = f"transform_config.config_groups.{name}"
    _refuse_unknown(group, ("type", "apply", "randomize", "requires_grad", "head_dim", "precision"), setting)
    _require(group["type"], ("hadamard", "random-hadamard", "random-matrix"), f"{setting}.type")
    _require(group.get("requires_grad") or False, (False,), f"{setting}.requires_grad")
    block = None if group.get("head_dim") is None else _positive(group["head_dim"], f"{setting}.head_dim")
    permuted = bool(group.get("randomize")) and group["type"] != "random-matrix"
    online = []
    for entry in group.get("apply") or ():
        _refuse_unknown(entry, ("targets", "ignore", "location", "inverse"), f"{setting}.apply")
        _require(entry["location"], ONLINE_LOCATIONS + FUSED_LOCATIONS, f"{setting}.apply.location")
        if entry["location"] in ONLINE_LOCATIONS:
            where = entry["location"], bool(entry.get("inverse"))
            patterns = _patterns(entry["targets"]), _patterns(entry.get("ignore"))
            online.append(Transform(name, group["type"], block, permuted, *where, *patterns))
    return online


def _patterns(raw: str | Sequence[str] | None) -> list[str]:
    patterns = [raw] if isinstance(raw, str) else list(raw or ())
    for pattern in patterns:
        if pattern.startswith("re:"):
            re.compile(pattern[3:])
    return patterns


def _positive(value: Any, setting: str) -> int:
    if type(value) is not int or value < 1:
        raise LoadError(f"{setting} must be a positive integer, not {value!r}")
    return value


def _require(value: object, allowed: Collection[object], setting: str) -> None:
    if value not in allowed:
        raise LoadError(f"{setting} is {value!r}, which is not supported (only {', '.join(map(str, allowed))})")


def _refuse_unknown(raw: Mapping[str, Any], known: Collection[str], setting: str) -> None:
    for key, value in raw.items():
        if key not in known and value not in (None, {}, []):
            raise LoadError(f"{setting}.{key} is set, and Paley does not implement it")

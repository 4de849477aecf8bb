"""How checkpoints lay out a layer's experts. Stacks are cut into one module an expert, which any format can read."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from paley.checkpoint.store import FLOATS, Entry, Store
from paley.errors import LoadError
from paley.formats.base import Module


@dataclass(frozen=True)
class Layout:
    """Under the experts' parent. An expert's modules are `{path}{index}.{name}`, and stacks are `{path}{name}`."""

    path: str
    up: tuple[str, ...]  # the gate's module and the way up, or one module for both
    down: str
    stacked: bool = False


GATE_AND_UP = ("gate_proj", "up_proj")
GATED = (  # the first is the usual one
    Layout("experts.", GATE_AND_UP, "down_proj"),
    Layout("experts.", ("w1", "w3"), "w2"),
    Layout("experts.", ("gate_up_proj",), "down_proj"),
    Layout("experts.", ("gate_up_proj",), "down_proj", stacked=True),
    Layout("", ("input_linear",), "output_linear", stacked=True),
    *(Layout(path, GATE_AND_UP, "down_proj", True) for path in ("experts.", "switch_mlp.", "experts.switch_glu.")),
)
UNGATED = (
    Layout("experts.", ("up_proj",), "down_proj"),
    Layout("experts.", ("up_proj",), "down_proj", stacked=True),
    Layout("switch_mlp.", ("fc1",), "fc2", stacked=True),
)
# What a stack's tensors are called in a module, by how their names end. Those that go on after a dot keep that part.
PARTS = {
    "": "weight",
    **{f"_{part}": f"weight_{part}" for part in ("scale", "scale_inv", "zero_point", "global_scale")},
    **{f"_{part}": part for part in ("bias", "blocks", "scales", "weight_scale", "weight_scale_2")},
    **{f"_input_{part}": f"input_{part}" for part in ("scale", "zero_point", "global_scale")},
}
PACKED = (torch.uint8, torch.uint32)  # types whose last axis does not count weights
Stack = dict[str, Entry]  # by name in a module


def expert_modules(
    store: Store, parent: str, count: int, hidden: int, width: int, gated: bool, interleaved: bool
) -> Iterator[list[Module]]:
    """Each expert's modules: one or two for its way up, then its way down."""
    layout = _find_layout(store, parent, gated)
    path = f"{parent}.{layout.path}"
    fused = gated and len(layout.up) == 1
    shapes = dict.fromkeys(layout.up, (2 * width if fused else width, hidden)) | {layout.down: (hidden, width)}
    stacks = _upright({name: _stack(store, path + name, count) for name in shapes}, shapes) if layout.stacked else {}
    if fused and stacks and _joined_by_llm_compressor(store, path + layout.up[0]):
        stacks |= zip(
            GATE_AND_UP, _gate_and_up(stacks.pop(layout.up[0]), path + layout.up[0], interleaved), strict=True
        )
        shapes = dict.fromkeys(GATE_AND_UP, (width, hidden)) | {layout.down: (hidden, width)}
    if f"{path}novices" in store and not store.entry(f"{path}novices").nbytes:
        store.ignore(f"{path}novices")  # llm-compressor's stand-ins for pruned experts, of which there are none
    for index in range(count):
        entries = {
            f"{path}{index}.{name}.{part}": _slice(entry, index)
            for name, stack in stacks.items()
            for part, entry in stack.items()
        }
        store.entries |= entries
        store.unread |= {name: entry.nbytes for name, entry in entries.items()}
        yield [
            Module(f"{path}{index}.{name}", *shape, "stacked" if _is_plain(stacks.get(name, {})) else "linear")
            for name, shape in shapes.items()
        ]
        for name in entries.keys() - store.unread.keys():  # which lets go of the stacks
            del store.entries[name]


def _find_layout(store: Store, parent: str, gated: bool) -> Layout:
    def is_stored(layout: Layout) -> bool:
        name = f"{parent}.{layout.path}{'' if layout.stacked else '0.'}{layout.up[0]}"
        return name in store.modules or any(name + ending in store for ending in PARTS)

    layouts = GATED if gated else UNGATED
    return next(filter(is_stored, layouts), layouts[0])


def _stack(store: Store, module: str, count: int) -> Stack:
    """Each tensor is read once, when its first slice is."""
    names = {part: module + ending for ending, part in PARTS.items() if module + ending in store.unread}
    if module in store.modules:
        names |= {name.removeprefix(f"{module}."): name for name in store.unread if name.startswith(f"{module}.")}
    if not names:
        raise LoadError(f"the checkpoint lacks the tensor {module}")
    if module in store and f"{module}_scale" in store and store.entry(module).dtype in FLOATS:
        raise LoadError(f"the tensor {module} is floats beside scales, which may or may not have been applied")
    stack = {}
    for part, name in names.items():
        entry = store.entry(name)
        read = cache(partial(store.take, name, None, (entry.dtype,)))
        if entry.shape[:1] == (count,):
            stack[part] = replace(entry, read=read)
        elif math.prod(entry.shape) == 1:  # one scale for all the experts
            stack[part] = _viewed(replace(entry, read=read), lambda scale: scale.flatten().expand(count))
        else:
            raise LoadError(f"the tensor {name} has shape {list(entry.shape)}, but the config has {count} experts")
    return stack


def _upright(stacks: dict[str, Stack], shapes: dict[str, tuple[int, int]]) -> dict[str, Stack]:
    """As [experts, outputs, inputs]. A square matrix cannot show how it lies, but then the other is not square."""
    weights = {name: stack["weight"] for name, stack in stacks.items() if "weight" in stack}
    unpacked = {name: entry.shape[1:] for name, entry in weights.items() if entry.dtype not in PACKED}
    if any(shape == shapes[name][::-1] != shapes[name] for name, shape in unpacked.items()):
        for stack in stacks.values():
            turned = [part for part in ("weight", "weight_scale_inv") if part in stack and len(stack[part].shape) == 3]
            stack |= {part: _viewed(stack[part], lambda tensor: tensor.mT) for part in turned}
    return stacks


def _joined_by_llm_compressor(store: Store, module: str) -> bool:
    return f"{module}.weight_packed" in store or f"{module}_scale" in store


def _gate_and_up(stack: Stack, module: str, interleaved: bool) -> tuple[Stack, Stack]:
    """Every tensor is the gate's and then the other's, even a scalar. Only the model's own two stay interleaved."""

    def half(part: str, index: int) -> Entry:
        if len(stack[part].shape) < 2 or stack[part].shape[1] % 2:
            raise LoadError(f"the {part} of {module} has shape {list(stack[part].shape)}, which has no two halves")
        if interleaved and part in ("weight", "bias"):
            return _viewed(stack[part], lambda tensor: tensor[:, index::2])
        return _viewed(stack[part], lambda tensor: tensor.chunk(2, dim=1)[index])

    return {part: half(part, 0) for part in stack}, {part: half(part, 1) for part in stack}


def _is_plain(stack: Stack) -> bool:
    return stack.keys() - {"bias"} == {"weight"} and stack["weight"].dtype in FLOATS


def _viewed(entry: Entry, view: Callable[[Tensor], Tensor]) -> Entry:
    shape = view(torch.empty(entry.shape, device="meta")).shape
    return replace(entry, shape=tuple(shape), read=lambda: view(entry.read()))


def _slice(entry: Entry, index: int) -> Entry:
    def read() -> Tensor:
        return entry.read()[index].clone(memory_format=torch.contiguous_format)

    return replace(entry, shape=entry.shape[1:], read=read)

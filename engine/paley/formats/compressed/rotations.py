"""Finds the matrix of each online transform. A matrix that modules share is stored under any one of them."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from paley.checkpoint.store import Store
from paley.errors import LoadError
from paley.formats.compressed.config import Transform
from paley.formats.transforms import rotation_of
from paley_kernels.operands import Rotation


class Rotations:
    def __init__(self, transforms: Sequence[Transform], store: Store, device: torch.device) -> None:
        self.transforms, self.store, self.device = transforms, store, device
        self._visited: set[tuple[str, str]] = set()
        self._classes = {"Linear", "Embedding"}
        self._digests: dict[str, bytes] = {}
        self._shared: dict[tuple[object, ...], str] = {}
        self._made: dict[tuple[object, ...], Rotation] = {}  # by content, so that equal matrices are one object

    def at(self, module: str, class_name: str, location: str, width: int) -> Rotation | None:
        self._visited.add((module, location))
        self._classes.add(class_name)
        found = [t for t in self.transforms if t.location == location and t.applies(module, class_name)]
        if not found:
            return None
        if len(found) > 1:
            groups = " and ".join(transform.group for transform in found)
            raise LoadError(f"{module} has two transforms at its {location} ({groups}), which is not supported")
        size = found[0].block or width
        if width % size:
            raise LoadError(f"the transform {found[0].group} has blocks of {size}, but {module} has a width of {width}")
        return self.make(found[0], module, size)

    def make(self, transform: Transform, module: str, size: int) -> Rotation:
        matrix = self._find(transform, module, "weight", (size, size))
        order = self._find(transform, module, "perm", (size,)) if transform.permuted else None
        hadamard = transform.type != "random-matrix"  # a random matrix is stored as it acts, inverted or not
        key = (self._digest(matrix), order and self._digest(order), hadamard, hadamard and transform.inverse)
        if key not in self._made:
            permutation = self._read(order) if order else None
            if permutation is not None and not torch.equal(permutation.sort().values.long(), torch.arange(size)):
                raise LoadError(f"the tensor {order} is not a permutation")
            self._made[key] = rotation_of(
                self._read(matrix),
                self.device,
                scale=size**-0.5 if hadamard else 1.0,
                order=permutation,
                transposed=hadamard and transform.inverse,
            )
        return self._made[key]

    def finish(self) -> None:
        """Refuse a transform on a module that never asked for one, such as a norm: it would be skipped in silence."""
        for transform in self.transforms:
            classes = [t for t in transform.targets if t.isidentifier() and t[0].isupper() and t not in self._classes]
            unvisited = (name for name in self.store.modules if (name, transform.location) not in self._visited)
            holders = tuple(f".{t.group}_{t.location}" for t in self.transforms)
            skipped = classes or sorted(n for n in unvisited if not n.endswith(holders) and transform.applies(n, None))
            if skipped:
                raise LoadError(
                    f"the transform {transform.group} at the {transform.location} of {skipped[0]} is not supported"
                )

    def _find(self, transform: Transform, module: str, part: str, shape: tuple[int, ...]) -> str:
        own = f"{module}.{transform.group}_{transform.location}.{part}"
        if own in self.store:
            if self.store.entry(own).shape != shape:
                self._read(own, shape)  # raises, naming both shapes
            return own
        inverse = transform.inverse if transform.type == "random-matrix" else None
        key = (transform.group, inverse, part, shape)
        if key not in self._shared:
            stored = (name for name, entry in self.store.entries.items() if entry.shape == shape)
            names = [name for name in stored if self._serves(name, transform.group, inverse, part)]
            if len({self._digest(name) for name in names}) != 1:
                problem = "the copies that it could share differ" if names else "no other module has one to share"
                raise LoadError(f"the checkpoint lacks the tensor {own}, and {problem}")
            self._shared[key] = names[0]
        return self._shared[key]

    def _serves(self, name: str, group: str, inverse: bool | None, part: str) -> bool:
        owner = name.rsplit(".", 2)[0]
        users = [t for t in self.transforms if t.group == group and name == f"{owner}.{group}_{t.location}.{part}"]
        users = [transform for transform in users if transform.applies(owner, "Linear")] or users
        return any(inverse in (None, transform.inverse) for transform in users)

    def _digest(self, name: str) -> bytes:
        if name not in self._digests:
            self._digests[name] = hashlib.sha256(self._read(name).view(torch.uint8).numpy().data).digest()
        return self._digests[name]

    def _read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name.endswith(".perm"):
            return self.store.take(name, shape, (torch.int64, torch.int32))
        return self.store.take_finite(name, shape)

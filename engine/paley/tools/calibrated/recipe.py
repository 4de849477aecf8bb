"""The best model for a size: balanced, rotated, rounded with feedback, and with its own width for each matrix."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from paley.checkpoint.store import Store
from paley.errors import PaleyError
from paley.formats.base import Loaded
from paley.formats.packing import pack_stream
from paley.formats.transforms import rotated, sylvester
from paley.tools.calibrated import budget
from paley.tools.calibrated.balance import balance, fold_into_norm, input_hessian, output_hessian, rows_of
from paley.tools.calibrated.model import Matrix, WatchedModel
from paley.tools.calibrated.site import Site
from paley.tools.compressed import compressed_config, hadamard_transform, weight_settings
from paley.tools.rounding import Feedback, searched
from paley.tools.schemes import count_weights
from paley_kernels.weights import GROUP_MULTIPLE

logger = logging.getLogger(__name__)

GROUP, PLAIN_GROUP = 128, 64  # with a rotation as wide, and without
FEWEST_BITS_BESIDE_FLOATS = 3  # for the layers. With fewer, a float embedding would leave a useless model
ROTATION_SHARE = 0.01  # of the budget, at most, for the Hadamard matrix
HEADER_BYTES = 96  # a tensor's entry in a file's header takes at most this and its name


class Recipe:
    def __init__(self, model: WatchedModel, store: Store, size: int, *, hadamard: bool, with_headers: bool) -> None:
        """Raises unless the model can be brought down to `size` bytes."""
        self._store = store
        self._device = model.ops.device
        self._norm_offset = model.ends.spec.norm_offset
        self._stacks = model.ops.stacks
        self._size = size
        self._with_headers = with_headers
        usable = [m for m in model.matrices if not m.module.is_router and m.module.inputs % GROUP_MULTIPLE == 0]
        self.widths: Mapping[str, int] = {}
        self.block = math.gcd(GROUP, *(matrix.module.inputs for matrix in usable)) if hadamard else 1
        while self.block > GROUP_MULTIPLE and 4 * self.block**2 > ROTATION_SHARE * size:
            self.block //= 2
        self.groups = {m.module.name: math.gcd(m.module.inputs, max(self.block, PLAIN_GROUP)) for m in usable}
        # A checkpoint without rotations is meant for other loaders, and transformers has no quantized embeddings.
        if hadamard or not self._fits([m for m in usable if m.module.role != "embedding"], FEWEST_BITS_BESIDE_FLOATS):
            if not self._fits(usable, budget.WIDTHS[0]):
                least = size - self._budget + self._bytes_at(budget.WIDTHS[0])
                bits = math.ceil(800 * least / count_weights(store, model.pairs)) / 100
                raise PaleyError(
                    f"this model needs at least {least:,} bytes, or {bits} bits a weight: {size - self._budget:,} are "
                    "in tensors that stay as they are, such as norms, routers and vision towers"
                )
            if not hadamard:
                logger.warning(
                    "At this size the embedding must be quantized too, so transformers cannot load the result"
                )
        # Loaders cast scales to the model's type, so only that one loses nothing.
        self._dtype = next(entry.dtype for name, entry in store.entries.items() if name in self.replaced)

    def _fits(self, matrices: list[Matrix], bits: int) -> bool:
        """Makes these the matrices to quantize, and says whether the rest leaves them this many bits."""
        self.matrices = matrices
        modules = [module for matrix in matrices for module in (matrix.module, matrix.shared_with) if module]
        self.replaced = {f"{module.name}.weight" for module in modules} | self._stacks
        kept = {name: entry for name, entry in self._store.entries.items() if name not in self.replaced}
        fixed = sum(entry.nbytes for entry in kept.values()) + 4 * self.block**2 * (self.block > 1)
        fixed += sum(self._store.entry(name).nbytes for name in self._stacks if name.endswith("bias"))
        if self._with_headers:  # a module has three tensors, and maybe a bias or the Hadamard matrix
            names = [*kept, *4 * [f"{module.name}.weight_packed" for module in modules]]
            fixed += sum(HEADER_BYTES + len(name) for name in names)
        self._budget = self._size - fixed
        return self._bytes_at(bits) <= self._budget

    def _bytes_at(self, bits: int) -> int:
        return sum(budget.stored_bytes(m.module, bits, self.groups[m.module.name]) for m in self.matrices)

    def allocate(self, sensitivities: Mapping[str, float]) -> None:
        def unit(matrix: Matrix) -> str:
            joined = self.block == 1 or budget.EXPERT_NUMBER.search(matrix.module.name)
            return matrix.siblings if joined else matrix.module.name

        units = ((unit(matrix), matrix.module, self.groups[matrix.module.name]) for matrix in self.matrices)
        self.widths = budget.allocate(units, sensitivities, self._budget)

    def solve(self, sites: list[Site]) -> dict[str, Tensor]:
        """The new tensors of these sites and of the norms before them."""
        tensors: dict[str, Tensor] = {}
        divisors = {site: torch.ones(site.outputs, device=self._device) for site in sites if self._covers(site)}
        for site in reversed(divisors):  # a site's balance goes into the rows of an earlier one
            if site.producer and site.producer[0] not in divisors:
                site.producer = None
            factors = balance(site, self.block)
            if site.norm:
                factors, norm = fold_into_norm(site.norm, factors, self._store, self._norm_offset)
                tensors |= norm
            elif site.producer:
                divisors[site.producer[0]][site.producer[1]] = factors
            feedback = Feedback(input_hessian(site, factors, self.block), self.groups[site.parts[0].module.name])
            all_divisors = divisors[site].split([part.outputs for part in site.parts])
            for part, by, slabs in zip(site.parts, all_divisors, site.slabs, strict=True):
                pieces = (
                    (matrix * factors / by[rows, None], output_hessian(slab, by[rows], site.tokens) if slab else None)
                    for (rows, matrix), slab in zip_longest(rows_of(part, self._device), slabs if site.tokens else ())
                )
                tensors |= {f"{part.module.name}.{key}": t for key, t in self._stored(part, pieces, feedback).items()}
                if part.bias is not None:
                    tensors[f"{part.module.name}.bias"] = (part.bias / by).to("cpu", self._dtype)
        return tensors

    def config(self) -> dict[str, Any]:
        by_form: dict[tuple[int, int], list[str]] = defaultdict(list)
        tables, linears = list[str](), list[str]()
        for matrix in self.matrices:
            for module in filter(None, (matrix.module, matrix.shared_with)):
                by_form[self.widths[matrix.module.name], self.groups[matrix.module.name]].append(module.name)
                (tables if module.role == "embedding" else linears).append(module.name)
        groups = [
            weight_settings(budget.targets(names), "pack-quantized", {"num_bits": bits, "type": "int"}, group)
            for (bits, group), names in sorted(by_form.items())
        ]
        steps = [(budget.targets(linears), "input"), (tables, "output")]
        transforms = {"v": hadamard_transform(self.block, steps, [])} if self.block > 1 else {}
        # Nothing else shows that the layers' inputs are scaled, which an adapter of the source would get wrong.
        return {"quantization_config": compressed_config(groups, [], transforms), "balanced_channels": True}

    def describe(self) -> str:
        counts = Counter[int]()
        for matrix in self.matrices:
            counts[self.widths[matrix.module.name]] += math.prod(matrix.module.shape)
        shares = ", ".join(f"{count / counts.total():.0%} at {bits} bits" for bits, count in sorted(counts.items()))
        return f"{len(self.matrices)} matrices ({shares})" + ", rotated" * (self.block > 1)

    def _covers(self, site: Site) -> bool:
        return site.parts[0].module.name in self.widths

    def _stored(
        self, part: Loaded, pieces: Iterator[tuple[Tensor, Tensor | None]], feedback: Feedback
    ) -> dict[str, Tensor]:
        """A piece is some rows, and their Hessian."""
        bits, group = self.widths[part.module.name], self.groups[part.module.name]
        scale_dtype = self._dtype if self._dtype.itemsize == 2 else torch.float16
        solved = (
            searched(rotated(rows, self.block), feedback, bits, group, scale_dtype, hessian) for rows, hessian in pieces
        )
        words, scales = zip(*((pack_stream(codes.codes, bits), codes.scale) for codes in solved), strict=True)
        tensors = {
            "weight_packed": torch.cat(words),
            "weight_scale": torch.cat(scales),
            "weight_shape": torch.tensor(part.module.shape),
        }
        if self.block > 1 and part.module == self.matrices[0].module:  # all modules share it
            tensors["v_input.weight"] = sylvester(self.block).float()
        return tensors

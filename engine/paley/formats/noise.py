"""Random weights for `--load-format dummy`, sized so that activations stay near 1."""

import numpy as np
import torch
from torch import Tensor

from paley_kernels.arithmetic import ceil_div
from paley_kernels.weights import MIDDLE_CODE, CodeKind, Codes

POOL = 1_000_003  # a prime, so that no two rows start at the same place in it
DEVIATIONS = {"fp4": 2.9, "fp8": 64.0, "table4": 0.5}  # of the codes' values; a table's are taken to reach 1


class Noise:
    """Tiles a pool of random values, which is many times faster than drawing billions."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device if device.type == "meta" else torch.device("cpu")
        self.dtype = dtype
        self.random = np.random.default_rng(0)
        self._normal = torch.from_numpy(self.random.standard_normal(POOL, dtype=np.float32))
        self._floats = self._normal.to(dtype)
        self._codes: dict[CodeKind, Tensor] = {}

    def floats(self, shape: tuple[int, ...], spread: float) -> Tensor:
        return self._tile(self._floats, shape).mul_(spread)

    def codes(self, shape: tuple[int, int], kind: CodeKind) -> tuple[Tensor, float]:
        """Codes of mean 0, and the scale that gives their matrix a gain of 1."""
        deviation = DEVIATIONS.get(kind) or max(1.0, MIDDLE_CODE[kind] / 4)
        if kind not in self._codes:
            self._codes[kind] = self._round(self._normal * deviation, kind)
        return self._tile(self._codes[kind], shape), shape[1] ** -0.5 / deviation

    def matrix(
        self,
        shape: tuple[int, int],
        kind: CodeKind,
        group: int,
        dtype: torch.dtype | None = None,
        *,
        zero: torch.dtype | None = None,
        offset: bool = False,
        table: tuple[float, ...] | None = None,
    ) -> Codes:
        """`dtype` is that of the scales, and `zero` that of the zeros if there are any."""
        codes, size = self.codes(shape, kind)
        group = min(group, shape[1])
        grid = (shape[0], ceil_div(shape[1], group))
        middle = MIDDLE_CODE.get(kind, 0)
        return Codes(
            kind,
            codes,
            self.full(grid, size / max(table or (1,)), dtype),
            group,
            zero=self.full(grid, middle, zero) if zero else None,
            offset=self.full(grid, -middle * size, dtype) if offset else None,
            table=table,
        )

    def order(self, inputs: int) -> Tensor:
        """Modules with the same input have the same order."""
        return torch.from_numpy(np.random.default_rng(0).permutation(inputs)).to(self.device, torch.int32)

    def full(self, shape: tuple[int, ...], value: float, dtype: torch.dtype | None = None) -> Tensor:
        return torch.full(shape, value, dtype=dtype or self.dtype, device=self.device)

    def _round(self, values: Tensor, kind: CodeKind) -> Tensor:
        if kind == "fp8":
            return values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        if kind not in MIDDLE_CODE:
            return torch.from_numpy(self.random.integers(16, size=POOL, dtype=np.uint8))
        middle = MIDDLE_CODE[kind]
        return (values.round().clamp(-max(1, middle - 1), middle - 1) + middle).to(torch.uint8)

    def _tile(self, pool: Tensor, shape: tuple[int, ...]) -> Tensor:
        result = torch.empty(shape, dtype=pool.dtype, device=self.device)
        for piece in () if result.is_meta else result.view(-1).split(POOL // 2):
            first = int(self.random.integers(POOL // 2))
            piece.copy_(pool[first : first + len(piece)])
        return result

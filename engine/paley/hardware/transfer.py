"""Moving small tensors to and from the device without waiting for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(values: Sequence[Any] | np.ndarray, dtype: type[np.generic], device: torch.device) -> Tensor:
    return _staged(values, dtype, device).to(device, non_blocking=True)


def _staged(values: Sequence[Any] | np.ndarray, dtype: type[np.generic], device: torch.device) -> Tensor:
    """A copy from pinned memory does not wait, and PyTorch reuses that memory only once the copy is done."""
    host = torch.from_numpy(np.asarray(values, dtype))
    return host.pin_memory() if device.type == "cuda" else host


class Buffer:
    """A vector that stays in place on the device, as recorded programs need."""

    def __init__(self, size: int, device: torch.device, dtype: type[np.generic] = np.int32) -> None:
        self.tensor = torch.from_numpy(np.zeros(size, dtype)).to(device)
        self._dtype = dtype
        self._shared = self.tensor.numpy() if device.type == "cpu" else None

    def fill(self, values: Sequence[float]) -> None:
        if self._shared is None:
            self.tensor[: len(values)].copy_(_staged(values, self._dtype, self.tensor.device), non_blocking=True)
        else:
            self._shared[: len(values)] = values

    def scatter(self, indices: list[int], values: list[int]) -> None:
        if self._shared is None:
            where, what = upload([indices, values], np.int32, self.tensor.device)
            self.tensor[where] = what
        else:
            self._shared[indices] = values


class Download:
    """Starts copying tensors to the host now, so that reading them later does not wait for steps launched since."""

    def __init__(self, *tensors: Tensor) -> None:
        # On a CPU they are read at once, since a recorded program will reuse their memory.
        self._lists = [tensor.tolist() for tensor in tensors] if tensors[0].is_cpu else None
        if tensors[0].is_cuda:
            self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            self._done = torch.cuda.Event()
            self._done.record()

    def lists(self) -> list[list[Any]]:
        if self._lists is None:
            self._done.synchronize()
            self._lists = [tensor.tolist() for tensor in self._copies]
        return self._lists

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
    """An int32 vector that stays in place on the device, as recorded programs need."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.tensor = torch.zeros(size, dtype=torch.int32, device=device)
        self._shared = self.tensor.numpy() if device.type == "cpu" else None

    def fill(self, values: list[int]) -> None:
        if self._shared is None:
            self.tensor[: len(values)].copy_(_staged(values, np.int32, self.tensor.device), non_blocking=True)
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
        self._done = None
        if tensors[0].is_cuda:
            tensors = tuple(tensor.to("cpu", non_blocking=True) for tensor in tensors)
            self._done = torch.cuda.Event()
            self._done.record()
        self._tensors = tensors

    def lists(self) -> list[list[Any]]:
        if self._done:
            self._done.synchronize()
        return [tensor.tolist() for tensor in self._tensors]

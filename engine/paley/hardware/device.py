"""Chooses the device, the kernels and the precision."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from paley.errors import LoadError
from paley.hardware.host import numa_nodes, usable_cores
from paley.options import EngineOptions
from paley_kernels.backend import Backend
from paley_kernels.reference import ReferenceBackend

FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among Linux's flags of a process


def choose_device(options: EngineOptions) -> torch.device:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise LoadError("--device cuda: PyTorch sees no CUDA GPU")
    if options.device != "auto":
        return torch.device(options.device)
    wants_cpu = options.kernels == "cpu" or (options.kernels == "triton" and _interprets_triton())
    return torch.device("cuda" if torch.cuda.is_available() and not wants_cpu else "cpu")


def choose_threads(options: EngineOptions) -> int:
    return options.threads or (usable_cores() if choose_device(options).type == "cpu" else torch.get_num_threads())


def set_torch_threads(count: int) -> None:
    """OpenMP's threads do not survive a fork, and an operation that counts on them waits for ever."""
    stat = Path("/proc/self/stat")
    flags = int(stat.read_text().rpartition(")")[2].split()[6]) if stat.exists() else 0
    torch.set_num_threads(1 if flags & FORKED_WITHOUT_EXEC else count)


def choose_kernels(options: EngineOptions) -> str:
    usual = "triton" if choose_device(options).type == "cuda" else "cpu"
    return usual if options.kernels == "auto" else options.kernels


def choose_backend(options: EngineOptions, config: Mapping[str, Any], rank: int | None = None) -> Backend:
    """With `rank`, for that share of a tensor-parallel model."""
    device, kernels, exact = choose_device(options), choose_kernels(options), options.dtype == "float32"
    if kernels == "cpu":
        if device.type != "cpu":
            raise LoadError("--kernels cpu cannot run on --device cuda")
        from paley_kernels.cpu import CpuBackend
        from paley_kernels.cpu.jit.linker import ExecutionRefused
        from paley_kernels.cpu.jit.targets import UnsupportedInstructions

        ranks = options.tensor_parallel_size
        nodes = numa_nodes() if rank is None else numa_nodes(rank, ranks)
        try:
            return CpuBackend(exact=exact, threads=choose_threads(options), nodes=nodes, lingers=ranks == 1)
        except UnsupportedInstructions as error:
            raise LoadError(str(error)) from None
        except ExecutionRefused as error:
            raise LoadError(f"{error}; allow it executable memory, or serve with --kernels reference") from None

    dtype = _activation_dtype(options, config, device)
    if options.batch_invariant and (kernels == "reference" or options.tensor_parallel_size > 1):
        other = "--kernels reference" if kernels == "reference" else "--tensor-parallel-size on a GPU"
        raise LoadError(f"--batch-invariant cannot be combined with {other}")
    if kernels == "reference":
        return ReferenceBackend(device, dtype, exact=exact)

    if find_spec("triton") is None:
        raise LoadError("--kernels triton: Triton is not installed")
    if device.type == "cpu" and not _interprets_triton():
        raise LoadError("--kernels triton needs a CUDA GPU, or TRITON_INTERPRET=1 to interpret the kernels on the CPU")
    if device.type == "cuda" and _interprets_triton():
        raise LoadError("TRITON_INTERPRET=1 runs the kernels on the CPU: unset it, or use --device cpu")
    from paley_kernels.triton import TritonBackend
    from paley_kernels.triton.checked import CheckedBackend

    backend = CheckedBackend if device.type == "cuda" else TritonBackend
    try:
        return backend(device, dtype, exact=exact, batch_invariant=options.batch_invariant)
    except NotImplementedError as error:
        raise LoadError(f"{error}; serve with --kernels reference instead") from None


def _interprets_triton() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _activation_dtype(options: EngineOptions, config: Mapping[str, Any], device: torch.device) -> torch.dtype:
    if options.dtype != "auto":
        return getattr(torch, options.dtype)
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if (config.get("dtype") or config.get("torch_dtype")) == "float16" else torch.bfloat16

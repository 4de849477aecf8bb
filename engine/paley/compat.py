"""Every use of another library's private parts. Tested with PyTorch 2.13, NumPy 2 and transformers 5.27."""

import os
from datetime import timedelta
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only as tree_map_only

_REBUILD_ARRAY = numpy.empty(0).__reduce__()[0]
NUMPY_ARRAY_GLOBALS: list[Any] = [  # what a pickled array of uint32 names
    (_REBUILD_ARRAY, "numpy._core.multiarray._reconstruct"),
    (_REBUILD_ARRAY, "numpy.core.multiarray._reconstruct"),
    numpy.ndarray,
    numpy.dtype,
    numpy.dtypes.UInt32DType,
]


def process_group(store: Any, rank: int, size: int, device: torch.device, timeout: timedelta) -> Any:
    """A group on the loopback interface that is not torch.distributed's default one."""
    if device.type == "cuda":
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        kind: Any = dist.ProcessGroupNCCL
        options = kind.Options()
    else:
        kind = dist.ProcessGroupGloo
        options = kind._Options()
        options._devices = [kind.create_device(hostname="127.0.0.1")]
    options._timeout = timeout
    return kind(store, rank, size, options)


def set_timeout(group: Any, timeout: timedelta) -> None:
    group._set_default_timeout(timeout)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own dictionary, which also takes what is no `Parameter`."""
    return module._parameters


def model_without_weights(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        return model_class._from_config(config, dtype=dtype, attn_implementation="eager")


def unused_tensor_patterns(model: Any) -> list[str]:
    return list(model._keys_to_ignore_on_load_unexpected or ())


def expert_gate(module: Any) -> Any:
    """What joins an expert's gate and up projections, if this is one of transformers' modules of experts."""
    return getattr(module, "_apply_gate", None)


def use_attention(config: Any, name: str) -> None:
    config._attn_implementation = name

"""Checkpoints and answers that come from the compressed-tensors library, and ways to open them with Paley."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from paley.checkpoint import Checkpoint
from paley.checkpoint.files import read_json
from paley.formats import open_weights
from paley.options import EngineOptions
from paley.tools.evaluate import Scorer
from paley_kernels.reference import ReferenceBackend
from paley_kernels.weights import Codes

FIXTURES = Path(__file__).parents[2] / "fixtures"
OPS = ReferenceBackend(torch.device("cpu"), torch.float32, exact=True)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def opened(folder, tensors, quantization_config=None, ops=OPS, **options):
    save_file({name: t.contiguous().clone() for name, t in tensors.items()}, folder / "model.safetensors")
    checkpoint = Checkpoint(folder, {"quantization_config": quantization_config})
    return open_weights(checkpoint, ops, EngineOptions(folder, **options))


def compressed_config(format="dense", targets=("Linear",), top=None, **group):
    groups = {"group_0": {"targets": list(targets), **group}} if group else {}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, **(top or {})}


def under(module, tensors):
    return {f"{module}.{name}": tensor for name, tensor in tensors.items()}


def matrix(projection):
    """The float matrix, with its columns in the checkpoint's order."""
    weight = projection.weight.decode() if isinstance(projection.weight, Codes) else projection.weight.float()
    return weight if projection.input_order is None else weight[:, projection.input_order.argsort()]


def calibrated(weight, settings):
    """A float weight beside its scales, as the library holds it before compressing."""
    args = QuantizationArgs(**settings)
    rows, columns = weight.shape
    height, width = args.block_structure or (rows if args.strategy == "tensor" else 1, args.group_size or columns)
    cells = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    cells = cells.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    least, most = cells.amin(dim=(1, 3)), cells.amax(dim=(1, 3))
    if args.strategy == "tensor":
        least, most = least.flatten(), most.flatten()
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = (448 * 6 / weight.abs().max()).reshape(1)
    scale, zero = calculate_qparams(least, most, args, state.get("weight_global_scale"))
    return state | {"weight_scale": scale, "weight_zero_point": zero}


def compress(state, format, settings):
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**settings))
    return BaseCompressor.get_value_from_registry(format).compress(state, scheme)


def copy_of(fixture, tmp_path):
    return Path(shutil.copytree(FIXTURES / fixture, tmp_path / fixture))


@contextmanager
def edited(folder):
    """The config and the tensors, which are saved again afterwards."""
    config = read_json(folder / "config.json")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    yield config, tensors
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")


def exact(folder, **options):
    return EngineOptions(folder, **{"kernels": "reference", "dtype": "float32", **options})


@torch.inference_mode()
def logprobs(folder, tokens, **options):
    return torch.cat(list(Scorer(Checkpoint.open(exact(folder, **options))).logprobs(tokens)))

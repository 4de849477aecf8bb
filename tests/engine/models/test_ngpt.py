"""nGPT against the log-probabilities that NVIDIA's own code gave for the fixtures."""

import shutil
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file, save_file

from paley.checkpoint import Checkpoint
from paley.errors import LoadError
from tests import tiny
from tests.engine.models import batches

REFERENCE, HUGGING_FACE = batches.FIXTURES / "ngpt-reference", batches.FIXTURES / "ngpt-hf"


@pytest.mark.parametrize("kernels", ["reference", batches.CPU])
@pytest.mark.parametrize("name", ["ngpt-reference", "ngpt-baseline", "ngpt-hf"])
def test_matches_the_training_code(name, kernels):
    folder = batches.FIXTURES / name
    assert batches.fixture_error(folder, *batches.load(folder, kernels=kernels)) < 2e-4


@pytest.mark.parametrize("folder", [REFERENCE, HUGGING_FACE])
def test_quantized_while_loading(folder):
    dense, _ = batches.load(folder)
    eight, four = (batches.load(folder, quantization=scheme) for scheme in ("hqq8", "hqq4"))
    assert four[0].weight_bytes < eight[0].weight_bytes < dense.weight_bytes
    assert batches.fixture_error(folder, *eight) < 0.02 < batches.fixture_error(folder, *four) < 0.25


def test_init_values_scale_the_stored_vectors(tmp_path):
    shutil.copytree(HUGGING_FACE, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    factors = {"attn_alpha": 2, "mlp_alpha": 4, "sqk": 0.5, "suv": 8, "sz": 0.25}
    with batches.edited_config(tmp_path) as config:
        config |= {f"{name}_init_value": config[f"{name}_init_value"] * factor for name, factor in factors.items()}
        config["suv_init_scaling"], factors["suv"] = 4, 2
    tensors = load_file(HUGGING_FACE / "model.safetensors")
    divisors = {name: factors.get(name.removesuffix(".weight").rpartition(".")[2], 1) for name in tensors}
    save_file({name: tensor / divisors[name] for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    assert batches.fixture_error(tmp_path, *batches.load(tmp_path)) < 2e-4


def resaved(file, vocab_size=None, prefix="", **extra):
    checkpoint = Checkpoint(REFERENCE / "ckpt.pt")
    store, settings = checkpoint.tensors(), checkpoint.config
    tensors = {name: store.take_finite(name, entry.shape) for name, entry in store.entries.items()}
    if vocab_size:
        for name in ("transformer.wte.weight", "lm_head.weight", "sz"):
            tensors[name] = tensors[name][torch.arange(vocab_size) % settings["vocab_size"]]
        settings["vocab_size"] = vocab_size
    torch.save({"model": {prefix + name: t for name, t in tensors.items()}, "model_args": settings, **extra}, file)
    return file


@pytest.mark.parametrize("prefix", ["", "_orig_mod."])
def test_the_file_itself_compiled_or_not(tmp_path, prefix):
    assert batches.fixture_error(REFERENCE, *batches.load(resaved(tmp_path / "step-9.pt", prefix=prefix))) < 2e-4


def test_padding_ids_are_not_sampled(tmp_path):
    file = resaved(tmp_path / "ckpt.pt", vocab_size=50304)
    assert batches.load(file)[0].sampled_vocab_size == 50257
    assert batches.load(file, tokenizer=str(REFERENCE))[0].sampled_vocab_size == 512
    tiny.write_tokenizer(tmp_path)
    assert batches.load(tmp_path)[0].sampled_vocab_size == tiny.VOCAB_SIZE


def test_other_objects_are_not_unpickled(tmp_path):
    with pytest.raises(LoadError, match="not unpickled"):
        batches.load(resaved(tmp_path / "ckpt.pt", learning_rate=Fraction(1, 3)))


@pytest.mark.parametrize("length", [0, 5000])
def test_a_file_cut_short(tmp_path, length):
    (tmp_path / "ckpt.pt").write_bytes((REFERENCE / "ckpt.pt").read_bytes()[:length])
    with pytest.raises(LoadError, match="damaged"):
        batches.load(tmp_path)


def test_a_pickle_of_another_program(tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "ckpt.pt")
    with pytest.raises(LoadError, match="not an nGPT checkpoint"):
        batches.load(tmp_path)


def test_transformers_has_no_ngpt():
    with pytest.raises(LoadError, match="only natively"):
        batches.load(HUGGING_FACE, model_impl="transformers")

"""A quantized, rotated embedding with a tied head, against the same matrix as floats."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from paley.formats.transforms import sylvester
from tests import tiny
from tests.engine.formats.oracle import compress, compressed_config, edited, logprobs, noise, opened, under
from tests.engine.models import batches

ROWS, WIDTH, BLOCK = tiny.VOCAB_SIZE, 64, 32
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


def rotated_vocabulary(bits):
    """Its tensors, its config, and the matrix that it stands for. Scales have either sign."""
    numbers = {"num_bits": bits, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
    scale = (noise(ROWS, WIDTH // 32, seed=1) / 2 ** (bits + 1)).half().float()
    codes = (noise(ROWS, WIDTH) * 2 ** (bits - 2)).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    weight = codes * scale.repeat_interleave(32, dim=1)
    stored = compress({"weight": weight, "weight_scale": scale}, "pack-quantized", numbers)
    hadamard = sylvester(BLOCK) * noise(BLOCK).sign()  # so that it differs from its inverse
    places = [
        (EMBEDDING, "weight_output", False),
        (EMBEDDING, "output", True),
        (HEAD, "input", False),
        (HEAD, "weight_input", True),
    ]
    apply = [{"targets": [name], "location": place, "inverse": inverse} for name, place, inverse in places]
    transforms = {"config_groups": {"r": {"type": "random-hadamard", "head_dim": BLOCK, "apply": apply}}}
    config = compressed_config("pack-quantized", [EMBEDDING, HEAD], {"transform_config": transforms}, weights=numbers)
    plain = (weight.view(-1, BLOCK) @ hadamard.T).view(ROWS, WIDTH) / BLOCK**0.5
    return stored, {f"{EMBEDDING}.r_output.weight": hadamard}, config, plain


@pytest.mark.parametrize("names", [[EMBEDDING], [EMBEDDING, HEAD]])
def test_one_packed_copy_serves_both(tmp_path, names):
    stored, tensors, config, plain = rotated_vocabulary(3)
    for name in names:
        tensors |= under(name, stored)
    weights = opened(tmp_path, tensors, config)
    vocabulary = weights.vocabulary(EMBEDDING, HEAD, ROWS, WIDTH, tied=True)
    weights.finish()
    assert vocabulary.head is vocabulary.embedding.matrix
    assert vocabulary.head.nbytes == stored["weight_packed"].nbytes + stored["weight_scale"].nbytes
    rows = vocabulary.embedding(torch.arange(ROWS), scale=3.0, residual=noise(ROWS, WIDTH))
    torch.testing.assert_close(rows, 3 * plain + noise(ROWS, WIDTH))
    torch.testing.assert_close(weights.ops.linear(torch.eye(WIDTH), vocabulary.head).T, plain)


@pytest.mark.parametrize(
    ("kernels", "model_impl"),
    [("reference", "auto"), ("reference", "transformers"), pytest.param("cpu", "auto", marks=batches.CPU.marks)],
)
def test_a_model_answers_as_with_the_plain_matrix(tmp_path, kernels, model_impl):
    stored, rotation, settings, plain = rotated_vocabulary(5)
    file, tokens = tiny.write(tmp_path, tie_word_embeddings=True) / "model.safetensors", tiny.prompt(20)
    save_file(load_file(file) | {f"{EMBEDDING}.weight": plain}, file, {"format": "pt"})
    expected = tiny.logprobs(tiny.oracle(tmp_path), tokens)
    with edited(tmp_path) as (config, tensors):
        config["quantization_config"] = settings
        del tensors[f"{EMBEDDING}.weight"]
        tensors |= under(EMBEDDING, stored) | rotation
    actual = logprobs(tmp_path, tokens, kernels=kernels, model_impl=model_impl)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)

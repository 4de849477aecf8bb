"""Transforms that the compressed-tensors library made, against its forward pass and against the base model."""

import pytest
import torch
from compressed_tensors.transform import TransformConfig, TransformFactory
from compressed_tensors.transform.utils.hadamard import random_hadamard_matrix
from safetensors.torch import save_file

from paley.errors import LoadError
from paley.formats.transforms import rotation_of, sylvester
from paley_kernels.reference.rows import rotate
from paley_kernels.weights import join_alike
from tests import tiny
from tests.engine.formats.oracle import OPS, compressed_config, edited, logprobs, noise, opened


def entry(location, targets=("Linear",), inverse=False, ignore=("lm_head",)):
    return {"location": location, "targets": list(targets), "inverse": inverse, "ignore": list(ignore)}


def config_of(**groups):
    return compressed_config(top={"transform_config": {"config_groups": groups}})


def transformed(model, groups):
    """Applies the groups, and returns the state with each shared matrix under only its last user."""
    for name, scheme in TransformConfig(config_groups=groups).config_groups.items():
        TransformFactory.from_scheme(scheme, name=name, seed=len(name)).apply_to_model(model, use_tqdm=False)
    return dict({tensor.data_ptr(): (name, tensor) for name, tensor in model.state_dict().items()}.values())


@pytest.mark.parametrize(("size", "butterfly"), [(64, 64), (32, 1), (96, 1), (576, 4), (960, 4), (1536, 8)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("permuted", [False, True])
def test_a_hadamard_matrix_runs_as_butterflies_where_it_has_them(size, butterfly, transposed, permuted):
    stored = random_hadamard_matrix(size, torch.float32, gen=torch.Generator().manual_seed(0))
    order = noise(size).argsort() if permuted else None
    rotation = rotation_of(stored, OPS.device, scale=size**-0.5, order=order, transposed=transposed)
    assert rotation.butterfly >= butterfly
    matrix = stored[order][:, order] if permuted else stored
    x = noise(3, 2, size)
    expected = x @ (matrix.T if transposed else matrix) / size**0.5
    torch.testing.assert_close(rotate(x.flatten(1), rotation), expected.flatten(1), atol=1e-4, rtol=0)


def test_a_matrix_is_believed_and_not_its_type():
    stored = sylvester(16).float()
    assert rotation_of(stored, OPS.device).dense is None
    stored[13, 6] *= -1
    assert torch.equal(rotate(torch.eye(16), rotation_of(stored, OPS.device)), stored)


@pytest.mark.parametrize(
    ("kind", "block", "randomize"),
    [
        ("hadamard", 16, True),
        ("random-hadamard", None, True),
        ("random-hadamard", 16, False),
        ("random-matrix", 8, False),
    ],
)
def test_a_layer_gives_what_the_library_gives(tmp_path, kind, block, randomize):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(48, 80), torch.nn.Linear(80, 48), torch.nn.Linear(48, 48))
    apply = [entry("input"), entry("output", inverse=True)]
    groups = {"t": {"type": kind, "head_dim": block, "randomize": randomize, "apply": apply}}
    weights = opened(tmp_path, transformed(model, groups), config_of(**groups))
    x = noise(5, 48)
    expected = model(x).detach()
    for name, layer in model.named_children():
        x = OPS.linear(x, OPS.pack([weights.projection(name, *layer.weight.shape, bias=True)]))
    weights.finish()
    torch.testing.assert_close(x, expected, atol=1e-4 * float(expected.abs().max()), rtol=0)


def test_an_embeddings_output_is_transformed(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 32))
    groups = {"t": {"type": "random-hadamard", "apply": [entry("output", ["Embedding"])]}}
    table = opened(tmp_path, transformed(model, groups), config_of(**groups)).table("0", 9, 32)
    torch.testing.assert_close(table(torch.arange(9)), model(torch.arange(9)))


def test_equal_matrices_are_one_rotation_so_that_layers_join(tmp_path):
    tensors = {f"{name}.weight": noise(8, 16) for name in "qkv"}
    tensors |= {f"{name}.v_input.weight": sylvester(16).double() for name in "qk"}
    weights = opened(tmp_path, tensors, config_of(v={"type": "hadamard", "apply": [entry("input")]}))
    assert len(join_alike([weights.projection(name, 8, 16) for name in "qkv"])) == 1
    weights.finish()


QUIP = {
    "v": {"type": "random-hadamard", "apply": [entry("input"), entry("weight_input", inverse=True)]},
    "u": {"type": "hadamard", "head_dim": 16, "apply": [entry("weight_output"), entry("output", inverse=True)]},
}
SPINQUANT = {
    name: {"type": "random-hadamard", "head_dim": block, "apply": apply}
    for name, block, apply in [
        (
            "R1",
            None,
            [
                entry("weight_output", ["re:.*(embed_tokens|o_proj|down_proj)$"]),
                entry("weight_input", ["re:.*(q|k|v|gate|up)_proj$", "lm_head"], inverse=True, ignore=()),
            ],
        ),
        ("R2", 16, [entry("weight_output", ["re:.*v_proj$"]), entry("weight_input", ["re:.*o_proj$"], inverse=True)]),
        ("R3", 16, [entry("q_attn", ["re:.*self_attn$"]), entry("k_cache", ["re:.*self_attn$"])]),
        ("R4", 48, [entry("input", ["re:.*down_proj$"]), entry("weight_input", ["re:.*down_proj$"], inverse=True)]),
    ]
}


@pytest.mark.parametrize("groups", [QUIP, SPINQUANT], ids=["quip", "spinquant"])
def test_a_rotated_model_stays_close_to_its_base(tmp_path, groups):
    folder, tokens = tiny.write(tmp_path, attention_bias=True), tiny.prompt(40)
    model = tiny.oracle(folder)
    for name, parameter in model.named_parameters():
        if "norm" in name:  # R1 commutes only with norms whose weights are folded away
            parameter.data.fill_(1)
    base = tiny.logprobs(model, tokens)
    with edited(folder) as (config, _):
        config["quantization_config"] = config_of(**groups)
    save_file({name: t.contiguous() for name, t in transformed(model, groups).items()}, folder / "model.safetensors")
    assert (logprobs(folder, tokens) - base).abs().max() < 1e-3

    with edited(folder) as (config, tensors):  # the comparison does notice one transform that is wrong
        tensors[max(name for name in tensors if name.endswith("_input.weight"))][0] *= -1
    assert (logprobs(folder, tokens) - base).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({"requires_grad": True}, {}, "requires_grad"),
        ({"type": "learned"}, {}, "type is 'learned'"),
        ({"head_dim": 5}, {}, "blocks of 5"),
        ({"head_dim": 8}, {}, r"lacks the tensor a\.v_input\.weight"),
        ({"randomize": True}, {"b.v_input.perm": torch.zeros(16).long()}, "not a permutation"),
        ({}, {"c.v_input.weight": -sylvester(16).float()}, "copies that it could share differ"),
        ({"apply": [entry("input"), entry("input", ["a"])]}, {}, "two transforms at its input"),
        ({"apply": [entry("input", ["a", "norm"])]}, {}, "the input of norm is not supported"),
        ({"apply": [entry("input", ["Linear", "LlamaMLP"])]}, {}, "the input of LlamaMLP is not supported"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, changes, tensors, message):
    tensors = {"a.weight": noise(8, 16), "norm.weight": noise(8), "b.v_input.weight": sylvester(16).float(), **tensors}
    with pytest.raises(LoadError, match=message):
        weights = opened(tmp_path, tensors, config_of(v={"type": "hadamard", "apply": [entry("input")], **changes}))
        weights.projection("a", 8, 16)
        weights.tensor("norm.weight", (8,))
        weights.finish()

"""Multi-token prediction heads against their equations. The head's block is transformers' own layer."""

import pytest
import torch
from safetensors.torch import save_file

from paley.errors import LoadError
from paley.models.inputs import one_step
from tests import tiny
from tests.engine.models import batches

PARTS = ("embedding_norm", "hidden_norm", "projection", "norm")
QWEN_NAMES = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
DEEPSEEK_NAMES = tuple(f"model.layers.2.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
QWEN_LAYERS = {"layer_types": ["linear_attention", "full_attention", "full_attention"], "mlp_only_layers": []}
WIDTH = tiny.SIZES["hidden_size"]


def write_with_head(folder, family):
    """A model of three layers, whose last becomes the head's block. Returns all three, and the head's other weights."""
    qwen = family.startswith("qwen")
    oracle = tiny.oracle(tiny.write_family(folder, family, num_hidden_layers=3, **QWEN_LAYERS if qwen else {}))
    head = {part: torch.ones(WIDTH, 2 * WIDTH) if part == "projection" else torch.ones(WIDTH) for part in PARTS}
    tiny.randomize(head.items(), seed=1)
    tensors = batches.tensors_of(folder)
    if qwen:
        tensors = {
            f"mtp.layers.0.{name.partition('layers.2.')[2]}" if "layers.2." in name else name: tensor
            for name, tensor in tensors.items()
        }
    else:  # these heads store their own copies
        tensors["model.layers.2.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["model.layers.2.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    for part, name in zip(PARTS, QWEN_NAMES if qwen else DEEPSEEK_NAMES, strict=True):
        tensors[f"{name}.weight"] = head[part] - int(qwen and part != "projection")  # Qwen's norms add one
    save_file(tensors, folder / "model.safetensors")
    with batches.edited_config(folder) as config:
        text = config.get("text_config", config)
        text["num_hidden_layers"] = 2
        text |= {key: text[key][:2] for key in ("layer_types", "mlp_layer_types") if text.get(key)}
    return oracle, head


@torch.no_grad()
def expected_guesses(oracle, head, tokens):
    """Row t is the distribution of token t + 2, from the model's final state at t and the embedding of token t + 1."""
    decoder = oracle.get_decoder()

    def norm(x, part):
        return torch.nn.functional.rms_norm(x, [WIDTH], head[part], decoder.config.rms_norm_eps)

    def join(block, arguments):
        embedded = norm(decoder.embed_tokens(torch.tensor([tokens[1:]])), "embedding_norm")
        previous = norm(decoder.norm(arguments[0]), "hidden_norm")
        return torch.cat([embedded, previous], dim=-1) @ head["projection"].T, *arguments[1:]

    outputs = []
    decoder.layers[-1].register_forward_pre_hook(join)
    decoder.layers[-1].register_forward_hook(lambda block, arguments, output: outputs.append(output))
    tiny.logprobs(oracle, tokens[:-1])
    return oracle.lm_head(norm(outputs[0][0], "norm")).log_softmax(dim=-1)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next", "glm4_moe", "deepseek_v3"])
@torch.inference_mode()
def test_guesses_follow_the_equations(tmp_path, family):
    tokens = tiny.prompt(25)
    expected = expected_guesses(*write_with_head(tmp_path, family), tokens)
    model, ops = batches.load(tmp_path, predictor=True, model_impl="native")
    hidden = model.forward(one_step([(0, 0, tokens)], 2, ops.device), batches.allocate(model, ops, 2, 1))
    predictor = model.predictor
    caches = batches.allocate(predictor, ops, 2, 0)
    for start, stop in ((0, 23), (23, 24)):
        predictor.previous = predictor.handover(hidden[start:stop])
        guessed = predictor.forward(one_step([(0, start, tokens[start + 1 : stop + 1])], 2, ops.device), caches)
        assert torch.allclose(predictor.logits(guessed).log_softmax(dim=-1), expected[start:stop], atol=1e-4)

    unasked, _ = batches.load(tmp_path, model_impl="native")
    assert unasked.predictor is None
    assert unasked.weight_bytes == model.weight_bytes


@pytest.mark.parametrize(("family", "reason"), [("glm4_moe", "stores no"), ("lfm2", "is implemented for")])
def test_a_head_that_cannot_be_had_is_refused(tmp_path, family, reason):
    with pytest.raises(LoadError, match=reason):
        batches.load(tiny.write_family(tmp_path, family), predictor=True)


def test_a_head_that_is_not_implemented_is_left_unread(tmp_path):
    tensors = batches.tensors_of(tiny.write_family(tmp_path, "nemotron_h"))
    save_file(tensors | {"mtp.layers.0.eh_proj.weight": torch.ones(WIDTH, 2 * WIDTH)}, tmp_path / "model.safetensors")
    assert batches.load(tmp_path, model_impl="native")[0].predictor is None

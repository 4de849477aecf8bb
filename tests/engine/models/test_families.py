"""Hybrids, latent attention, today's experts and wrappers against transformers, on tiny random models."""

import pytest
import torch
from safetensors.torch import save_file

from paley.errors import LoadError
from tests import tiny
from tests.engine.models import batches

ONE_OF_EACH_MIXER = ["qwen3_next", "gemma4_text", "gpt_oss", "deepseek_v3", "minimax_m2", "lfm2", "nemotron_h"]


@pytest.mark.parametrize("kernels", ["reference", batches.CPU])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_matches_transformers(tmp_path, family, kernels):
    tiny.write_family(tmp_path, family)
    assert batches.error(tmp_path, kernels=kernels, model_impl="native") < 1e-4


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
@pytest.mark.parametrize("family", ONE_OF_EACH_MIXER)
def test_matches_transformers_on_triton(tmp_path, family):
    pytest.importorskip("triton")
    oracle, tokens = tiny.oracle(tiny.write_family(tmp_path, family)), tiny.prompt(23)
    [actual] = batches.logprobs(*batches.load(tmp_path, kernels="triton", model_impl="native"), [tokens], chunks=[22])
    assert (actual - tiny.logprobs(oracle, tokens)).abs().max() < 1e-3


@pytest.mark.parametrize("wrapper", tiny.WRAPPERS)
def test_a_wrapper_serves_its_text(tmp_path, wrapper):
    tiny.write_family(tmp_path, wrapper)
    assert batches.error(tmp_path, lengths=[36], model_impl="native") < 1e-4


@pytest.mark.parametrize("kernels", ["reference", batches.CPU])
@pytest.mark.parametrize("name", batches.FAMILY_FIXTURES)
def test_written_by_llm_compressor(name, kernels):
    folder = batches.FIXTURES / "families" / name
    assert batches.fixture_error(folder, *batches.load(folder, kernels=kernels, model_impl="native")) < 1e-4


def test_a_wrapper_of_any_name_skips_only_its_towers(tmp_path):
    oracle = tiny.oracle(tiny.write_family(tmp_path, "idefics3"))
    with batches.edited_config(tmp_path) as config:
        config["model_type"] = "unheard_of"
    assert batches.error(tmp_path, oracle, lengths=[20], model_impl="native") < 1e-4

    stray = "model.text_model.layers.0.image_gate.weight"
    save_file(batches.tensors_of(tmp_path) | {stray: torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(LoadError, match=stray):
        batches.load(tmp_path)


def test_tables_are_built_only_for_the_context_that_is_served(tmp_path):
    oracle = tiny.oracle(tiny.write_family(tmp_path, "ministral3", max_position_embeddings=2**40))
    model, ops = batches.load(tmp_path)
    model.set_context(48)
    tokens = tiny.prompt(48)
    assert torch.allclose(batches.logprobs(model, ops, [tokens])[0], tiny.logprobs(oracle, tokens), atol=1e-4)
    tables = {table for s in model.cache_specs for table in (s.rope.cos, s.rope.sin, s.query.position_gain)}
    assert sum(table.nbytes for table in tables) == 48 * model.position_bytes

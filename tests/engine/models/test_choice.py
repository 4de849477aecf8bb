"""Which implementation a config gets, and what is refused."""

import shutil

import pytest

from paley.errors import LoadError
from tests import tiny
from tests.engine.models import batches


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def edited(original, tmp_path):
    def edit(**settings):
        shutil.copytree(original, tmp_path, dirs_exist_ok=True)
        with batches.edited_config(tmp_path) as config:
            config |= settings
        return tmp_path

    return edit


@pytest.mark.parametrize("settings", [{"hidden_act": "mish"}, {"partial_rotary_factor": 0.5}])
def test_a_setting_that_is_not_native_goes_to_the_fallback(edited, settings):
    folder = edited(**settings)
    with pytest.raises(LoadError, match=next(iter(settings))):
        batches.load(folder, model_impl="native")
    assert batches.error(folder) < 1e-4


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": None}, "model_type"),
        ({"model_type": "t5"}, "not a decoder-only"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"attention_bias": "no"}, "attention_bias"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"is_causal": False}, "is_causal"),
    ],
)
def test_a_bad_setting_is_named(edited, settings, named):
    with pytest.raises(LoadError, match=named):
        batches.load(edited(**settings))


def test_gemma_refuses_float16(edited):
    with pytest.raises(LoadError, match="float16"):
        batches.load(edited(model_type="gemma2"), dtype="float16")


@pytest.mark.parametrize("model_type", ["llama", "own_type"])
def test_code_in_a_checkpoint_never_runs(edited, model_type):
    folder = edited(model_type=model_type, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    if model_type == "llama":
        batches.load(folder, model_impl="transformers")
    else:
        with pytest.raises(LoadError, match="runs no code"):
            batches.load(folder)
    assert not (folder / "ran").exists()

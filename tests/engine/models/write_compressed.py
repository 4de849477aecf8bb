"""Writes tests/fixtures/families. It needs an environment of its own, since llm-compressor holds transformers back.

python -m tests.engine.models.write_compressed tests/fixtures/families qwen3_next-quip gpt_oss-w4a16 ...
"""

import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import QuIPModifier

from tests import tiny

BLOCK = 8
PRESETS = {"w4a16": "W4A16_ASYM", "quip": "W4A16"}
IGNORE = ["lm_head", "re:.*(visual|vision|gate$|router|in_proj_[ab]$|in_proj_ba$).*"]
SETTINGS = {  # where that environment would otherwise compute another model than the config describes
    "gpt_oss": {"swiglu_limit": 7.0},  # llm-compressor's experts know no other limit
    "granitemoehybrid": {"mamba_n_groups": 1},  # transformers 5.21 normalises across groups
    "nemotron_h": {"time_step_min": 1e-12},  # and takes this for a floor of dt
}


def recipe(name):
    scheme = preset_name_to_scheme(PRESETS[name], ["Linear"])
    if scheme.weights.strategy == "group":
        scheme.weights.group_size = 16
    quantize = QuantizationModifier(config_groups={"group_0": scheme}, ignore=IGNORE)
    rotate = QuIPModifier(transform_type="hadamard", transform_block_size=BLOCK, ignore=IGNORE)
    return [rotate, quantize] if name == "quip" else [quantize]


def write(folder, scratch):
    """The expected values are those of the library's own model, which rounds its weights as it runs."""
    family, scheme = folder.name.split("-")
    model = tiny.oracle(tiny.write_family(scratch, family, **SETTINGS.get(family, {})))
    oneshot(model=model, recipe=recipe(scheme), pipeline="datafree")
    cases = []
    for tokens in (tiny.prompt(60), tiny.prompt(30, seed=1)):
        scores = tiny.logprobs(model, tokens)[range(len(tokens) - 1), tokens[1:]]
        cases.append({"tokens": tokens, "logprobs": [None, *(round(score, 5) for score in scores.tolist())]})
    model.save_pretrained(folder, save_compressed=True)
    tools = ", ".join(f"{name} {version(name)}" for name in ("llmcompressor", "compressed-tensors", "transformers"))
    (folder / "expected.json").write_text(json.dumps({"written_by": tools, "cases": cases}) + "\n")


if __name__ == "__main__":
    for name in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as scratch:
            write(Path(sys.argv[1]) / name, scratch)

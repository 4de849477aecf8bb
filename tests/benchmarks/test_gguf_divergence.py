import pytest
import torch

from benchmarks.gguf_divergence import dequantized, divergence
from paley.checkpoint import Checkpoint
from paley.tools.evaluate import Scorer
from tests import tiny
from tests.engine.checkpoint.llama_gguf import write_gguf
from tests.engine.formats.oracle import exact


def test_the_form_of_the_divergence_has_the_usual_value():
    reference, other = torch.randn(2, 5, 100, generator=torch.Generator().manual_seed(0)).log_softmax(dim=-1)
    usual = torch.nn.functional.kl_div(other, reference, log_target=True, reduction="batchmean")
    assert divergence(reference, other, torch.tensor(True)) == pytest.approx(float(usual), rel=1e-5)


@torch.inference_mode()
def test_the_reference_agrees_with_paley_in_float32(tmp_path):
    checkpoint = Checkpoint.open(exact(write_gguf(tiny.write(tmp_path), tmp_path / "model.gguf")))
    tokens = tiny.prompt(20)
    ours = torch.cat(list(Scorer(checkpoint).logprobs(tokens)))
    assert torch.allclose(tiny.logprobs(dequantized(checkpoint), tokens), ours, atol=1e-4)

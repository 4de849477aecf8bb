"""How far Paley's and llama.cpp's predictions lie from those of a GGUF file's weights in float32.

python -m benchmarks.gguf_divergence FILE.gguf... --llama-cpp llama.cpp/build/bin --text wiki.txt

The reference is transformers' Llama with the weights that the gguf library decodes, so the files must be Llamas.
As in llama-perplexity, the second half of each window is scored.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.gguf_race import add_file_arguments
from paley.checkpoint import Checkpoint
from paley.options import EngineOptions
from paley.text.tokenizer import Tokenizer
from paley.tools.evaluate import Scorer

WINDOW = 512
FIRST = WINDOW // 2  # of the positions that are scored


class Saved(NamedTuple):
    """What llama-perplexity writes. A log-probability is `floor + step * code`, or less where the code is 0."""

    tokens: np.ndarray  # [windows, WINDOW]
    steps: np.ndarray  # [windows, positions, 1]
    floors: np.ndarray
    codes: np.ndarray  # [windows, positions, vocabulary]


def read_saved(file: Path) -> Saved:
    window, vocabulary, windows = np.fromfile(file, np.int32, 3, offset=8).tolist()
    tokens = np.fromfile(file, np.int32, windows * window, offset=20).reshape(windows, window)
    row = np.dtype([("step", "f4", (1,)), ("floor", "f4", (1,)), ("codes", "u2", (vocabulary + vocabulary % 2,))])
    rows = np.fromfile(file, row, offset=20 + tokens.nbytes).reshape(windows, window - 1 - window // 2)
    return Saved(tokens, rows["step"], rows["floor"], rows["codes"][..., :vocabulary])


def run_llama_cpp(programs: Path, file: Path, text: Path, threads: int, windows: int) -> Saved:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "logits"
        flags = ["-m", file, "-f", text, "-t", threads, "-c", WINDOW, "--chunks", windows]
        command = [programs / "llama-perplexity", *flags, "--kl-divergence-base", out]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
        if done.returncode or "Final estimate" not in done.stdout + done.stderr:
            raise SystemExit(done.stderr)
        return read_saved(out)


def dequantized(checkpoint: Checkpoint) -> LlamaForCausalLM:
    config = LlamaConfig(**{key: value for key, value in checkpoint.config.items() if key != "quantization_config"})
    stored = {tensor.name: tensor for file in checkpoint.files for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    with torch.device("meta"):
        wanted = dict(LlamaForCausalLM(config).named_parameters())
    weights = {}
    for name in wanted:
        tensor = stored[names.get_name(name, try_suffixes=(".weight", ".bias"))]
        weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if name.split(".")[-2] in ("q_proj", "k_proj"):  # the file has the two rows of a rotated pair side by side
            rows = torch.arange(len(weight)).view(-1, config.head_dim // 2, 2)
            weight = weight[rows.mT.flatten()]
        weights[name] = weight
    return LlamaForCausalLM.from_pretrained(None, config=config, state_dict=weights, dtype=torch.float32)


def divergence(reference: Tensor, logprobs: Tensor, known: Tensor) -> float:
    """The mean of KL(reference || model), in a form whose terms are never negative.

    llama.cpp saves nothing more than 16 nats below its favourite. In this form, leaving such tokens out for both
    programs takes away only their own small share, and the rounding of what it saves counts only by its square.
    """
    ratio = (logprobs - reference).double()
    return float((reference.exp() * (ratio.expm1() - ratio)).where(known, 0).sum(dim=-1).mean())


@torch.inference_mode()
def measure(file: Path, arguments: argparse.Namespace) -> str:
    saved = run_llama_cpp(arguments.llama_cpp, file, arguments.text, arguments.threads, arguments.windows)
    checkpoint = Checkpoint.open(EngineOptions(str(file), threads=arguments.threads, max_model_len=WINDOW))
    start = Tokenizer.of(checkpoint).encode("")[:1]  # llama.cpp puts it in place of a window's first token
    scorer = Scorer(checkpoint)
    oracle = dequantized(checkpoint)
    found = []
    for tokens, steps, floors, codes in zip(*saved, strict=True):
        inputs = [*start, *tokens[len(start) : -1].tolist()]
        reference = oracle(torch.tensor([inputs]), logits_to_keep=len(codes)).logits[0].log_softmax(dim=-1)
        ours = torch.cat(list(scorer.logprobs(inputs)))[FIRST:].cpu()
        peers = torch.tensor(floors + steps * codes)
        found.append([divergence(reference, logprobs, torch.tensor(codes > 0)) for logprobs in (ours, peers)])
    paley, llama_cpp = np.mean(found, axis=0)
    count = len(found) * (WINDOW - 1 - FIRST)
    return f"{file.name}: KL of Paley {paley:.6f}, of llama.cpp {llama_cpp:.6f}, over {count} predictions"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_file_arguments(parser)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    for file in arguments.files:
        print(measure(file, arguments), flush=True)


if __name__ == "__main__":
    main()

"""Texts a second with all-MiniLM-L6-v2: Paley, sentence-transformers and ONNX Runtime, on the same cores.

python -m benchmarks.embeddings [--texts N] [--rounds N]

Each is timed from texts to vectors, tokenizing included. They take turns, and the median round counts. The peers sort
their texts by length to save padding, and the faster of sentence-transformers' two batch sizes is the baseline.
"""

import argparse
import random
import time
from functools import partial
from pydoc_data.topics import topics
from statistics import median

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

from paley import LLM
from paley.hardware.host import usable_cores

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX = "Xenova/all-MiniLM-L6-v2"
BATCH_SIZES = (8, 32)
BASELINE = "sentence-transformers"


def mixed_texts(count):
    """Runs of Python's own manual, from a query's length to a long passage's."""
    words = [word for name in sorted(topics) for word in topics[name].split() if word.strip(".,").isalpha()]
    rng = random.Random(0)
    starts = (rng.randrange(len(words) - 200) for _ in range(count))
    return [" ".join(words[start : start + round(5 * 40 ** rng.random())]) for start in starts]


def with_paley(llm, texts):
    return np.array([result.embedding for result in llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)])


def with_onnx(session, library, texts, batch_size):
    order = np.argsort([len(text) for text in texts])
    vectors = np.empty((len(texts), 384), np.float32)
    for first in range(0, len(texts), batch_size):
        chosen = order[first : first + batch_size]
        batch = library.tokenizer([texts[at] for at in chosen], padding=True, truncation=True, return_tensors="np")
        sums = np.einsum("btw,bt->bw", session.run(None, dict(batch))[0], batch["attention_mask"].astype(np.float32))
        vectors[chosen] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    return vectors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=160)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    texts = mixed_texts(arguments.texts)
    threads = usable_cores()
    torch.set_num_threads(threads)
    library = SentenceTransformer(MODEL, device="cpu")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX, "onnx/model.onnx"), settings)
    racers = {
        **{(BASELINE, size): partial(library.encode, batch_size=size) for size in BATCH_SIZES},
        **{("ONNX Runtime", size): partial(with_onnx, session, library, batch_size=size) for size in BATCH_SIZES},
        ("Paley", None): partial(with_paley, LLM(MODEL, device="cpu")),
        ("Paley, -q hqq8", None): partial(with_paley, LLM(MODEL, device="cpu", quantization="hqq8")),
    }
    seconds = {racer: [] for racer in racers}
    vectors = {}
    for embed in racers.values():
        embed(texts[:8])
    for _ in range(arguments.rounds):
        for racer, embed in racers.items():
            time.sleep(0.2)  # the last one's threads spin for a while
            start = time.perf_counter()
            vectors[racer] = embed(texts)
            seconds[racer].append(time.perf_counter() - start)

    lengths = [len(ids) for ids in library.tokenizer(texts, truncation=True).input_ids]
    print(f"{len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all; {threads} threads\n")
    rates = {racer: len(texts) / median(times) for racer, times in seconds.items()}
    best = max((racer for racer in racers if racer[0] == BASELINE), key=rates.get)
    print(f"| | Batch size | Texts a second | Against {BASELINE} | Lowest cosine with it |\n|---|---|---|---|---|")
    for racer, rate in rates.items():
        cosine = (vectors[racer] * vectors[best]).sum(axis=1).min()
        print(f"| {racer[0]} | {racer[1] or ''} | {rate:.0f} | {rate / rates[best]:.2f}x | {cosine:.5f} |")


if __name__ == "__main__":
    main()

"""Text to calibrate or to measure on: a model's own samples, or the user's file."""

import gc
import json
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError

from paley.checkpoint import Checkpoint
from paley.core.engine import Engine
from paley.errors import PaleyError
from paley.hardware.device import choose_device
from paley.hardware.host import free_memory
from paley.messages import Request
from paley.params import SamplingParams
from paley.text.tokenizer import Tokenizer
from paley.tools.progress import Track

LENGTH = 256  # tokens in a sample
SHORTEST = 16
TOGETHER = 24
CHAT_EVERY = 3  # one sample in so many is a chat
MARK = "PALEY0MARK"
# The share of free memory that a model's files may be, for it to write its samples as it is, or else in 4 bits.
FITS, FITS_IN_4_BITS = 0.7, 2.4


def own_samples(checkpoint: Checkpoint, count: int, seed: int, track: Track) -> list[list[int]]:
    """Each goes on from one random token at temperature 1. In a chat that opens the user's turn, so it writes both."""
    tokenizer = Tokenizer.of(checkpoint)
    options = replace(checkpoint.options, max_num_seqs=TOGETHER, speculative_config="none", enable_prefix_caching=False)
    threads = torch.get_num_threads()
    engine = Engine(replace(options, quantization=_to_fit(checkpoint)), grammars=False)
    try:
        length = min(LENGTH, engine.info.max_model_len)
        vocabulary = range(min(tokenizer.backend.get_vocab_size(), engine.info.vocab_size))
        words = [token for token in vocabulary if token not in tokenizer.special_tokens]
        plain, chat = start_of(tokenizer), _chat_opening(tokenizer)
        rng = random.Random(seed)
        samples = []
        for index in range(count):
            opening = chat if index % CHAT_EVERY == 1 and 0 < len(chat) < length // 2 else plain
            samples.append([*opening, rng.choice(words)])
            params = SamplingParams(max_tokens=length - len(samples[-1]), seed=rng.getrandbits(32), ignore_eos=True)
            engine.submit(Request(index, list(samples[-1]), params))
        finished = 0
        for wanted in track("Sampling", range(count)):
            while finished <= wanted:
                for output in engine.step():
                    if output.error:
                        raise PaleyError(f"{options.model} cannot write samples: {output.error}")
                    samples[output.id] += output.tokens
                    finished += output.finish_reason is not None
        return samples
    finally:
        engine.close()
        del engine
        gc.collect()  # its recorded steps refer to it, and the work to come needs the memory of its weights
        torch.set_num_threads(threads)


def file_samples(checkpoint: Checkpoint, file: Path, count: int, longest: int) -> list[list[int]]:
    """Up to `count` pieces from all over a text, or over chats in JSON Lines, in a fixed random order."""
    text, tokenizer = read_text(file), Tokenizer.of(checkpoint)
    rng = random.Random(0)
    if file.suffix.lower() in (".jsonl", ".ndjson", ".json") or text.lstrip().startswith(('{"', "[{")):
        lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
        documents = [_document(tokenizer, line, f"{file}, line {number}") for number, line in lines]
    else:
        documents = [text]
    start = start_of(tokenizer)
    encoded = [tokenizer.encode(each, add_special_tokens=False) for each in rng.sample(documents, len(documents))]
    encoded = [tokens[len(start) :] if tokens[: len(start)] == start else tokens for tokens in encoded]
    stride = max(SHORTEST, min(LENGTH, longest, sum(map(len, encoded)) // 8)) - len(start)
    pieces = [start + tokens[first : first + stride] for tokens in encoded for first in range(0, len(tokens), stride)]
    if len(pieces) < 2:
        raise PaleyError(f"{file} is too short to calibrate on: give at least {2 * SHORTEST} tokens")
    return rng.sample(pieces, min(count, len(pieces)))


def start_of(tokenizer: Tokenizer) -> list[int]:
    """A model that is trained to see a start token predicts badly without one."""
    return [token for token in tokenizer.encode("")[:1] if token == tokenizer.reference.bos_token_id]


def read_text(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise PaleyError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise PaleyError(f"{file} is not UTF-8 text: {error}") from None
    if not text:
        raise PaleyError(f"{file} is empty")
    return text


def _to_fit(checkpoint: Checkpoint) -> str | None:
    device = choose_device(checkpoint.options)
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()
    size = sum(file.stat().st_size for file in checkpoint.files)
    if size > FITS_IN_4_BITS * free:
        raise PaleyError(f"{checkpoint.options.model} is too large for this machine to sample from: give it a text")
    return "hqq4" if size > FITS * free else None


def _chat_opening(tokenizer: Tokenizer) -> list[int]:
    try:
        opening, marked, _ = _render(tokenizer, [{"role": "user", "content": MARK}]).partition(MARK)
    except (TemplateError, ValueError):  # such as a model with no template
        return []
    return tokenizer.encode(opening, add_special_tokens=False) if marked else []


def _render(tokenizer: Tokenizer, messages: Sequence[Any], tools: Any = None) -> str:
    return tokenizer.reference.apply_chat_template(messages, tools=tools, tokenize=False)


def _document(tokenizer: Tokenizer, line: str, where: str) -> str:
    try:
        match json.loads(line):
            case {"messages": [{"role": str()}, *_] as messages, **others}:
                return _render(tokenizer, messages, others.get("tools"))
            case [{"role": str()}, *_] as messages:
                return _render(tokenizer, messages)
            case {"text": str(text)}:
                return text
    except json.JSONDecodeError as error:
        raise PaleyError(f"{where} is not JSON: {error}") from None
    except (TemplateError, ValueError, TypeError) as error:
        raise PaleyError(f"{where} does not fit the model's chat template: {error}") from None
    raise PaleyError(f'{where} must be an object with "messages" or "text"')

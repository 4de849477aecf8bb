"""The engine without HTTP, in the caller's process."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import numpy as np
import torch
from tqdm.auto import tqdm

from paley.core.opening import open_engine
from paley.errors import InvalidRequest, PaleyError
from paley.hardware.device import set_torch_threads
from paley.messages import Logprob, Output, Request
from paley.options import EngineOptions
from paley.params import SamplingParams
from paley.text.bans import Bans
from paley.text.detokenizer import TextStream
from paley.text.pooling import Pooler, PoolingParams, Work
from paley.text.prompts import Chat, Prompt, as_batch, chat_tokens, content_of, tokens_of
from paley.text.tokenizer import Tokenizer

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = str | Sequence[str | None] | None  # a name for all prompts, or one for each; None is the base model


@dataclass
class Completion:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] | None = None
    finish_reason: str | None = None  # "stop" or "length"


@dataclass
class Generation:
    """A prompt and its `n` completions."""

    prompt_token_ids: list[int]
    outputs: list[Completion]
    prompt_logprobs: list[Logprob | None] | None = None  # None for the first token


@dataclass
class Embedding:
    prompt_token_ids: list[int]
    embedding: list[float]

    @property
    def outputs(self) -> Self:
        """Programs for vLLM read `outputs.embedding`."""
        return self


@dataclass
class _Choice:
    generation: Generation
    completion: Completion
    text: TextStream

    def take(self, output: Output) -> None:
        completion = self.completion
        if output.error:
            raise PaleyError(str(output.error))
        if output.prompt_logprobs is not None:
            self.generation.prompt_logprobs = [None, *output.prompt_logprobs]
        for number, token in enumerate(output.tokens):
            completion.token_ids.append(token)
            completion.text += self.text.push(token)
            if completion.logprobs is not None and output.logprobs:
                completion.logprobs.append(output.logprobs[number])
            if self.text.stop is not None:
                break
        if output.finish_reason:
            completion.text += self.text.flush()
        completion.finish_reason = output.finish_reason if self.text.stop is None else "stop"


class LLM:
    """`LLM(model, **options)`: the options are the engine's flags of `paley serve`, spelled with underscores."""

    def __init__(self, model: str, **options: Any) -> None:
        chosen = EngineOptions(model, **options)
        self._tokenizer = Tokenizer.load(chosen)
        with _torch_settings(torch.get_num_threads()):
            self._engine = open_engine(chosen, grammars=False)
            self._threads = torch.get_num_threads()
        self._bans = Bans(self._tokenizer, self._tokenizer.generation_config, self._engine.info.vocab_size)
        self._ids = itertools.count()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        sampling_params: Params = None,
        use_tqdm: bool | None = None,
        adapter: Adapters = None,
    ) -> list[Generation]:
        """Run the prompts as one batch. `params`, or as in vLLM `sampling_params`, is one for all or one for each."""
        self._engine.info.require("generate")
        if params is not None and sampling_params is not None:
            raise InvalidRequest("give params or sampling_params, not both", "params")
        params = sampling_params if params is None else params
        batch = [tokens_of(prompt, self._tokenizer) for prompt in as_batch(prompts)]
        if isinstance(params, Sequence):
            each = [self._bans.apply(its_params) for its_params in params]
        else:
            each = [self._bans.apply(params or SamplingParams())] * len(batch)
        if len(each) != len(batch):
            raise InvalidRequest(f"{len(each)} sets of params for {len(batch)} prompts", "params")
        adapters = [adapter] * len(batch) if adapter is None or isinstance(adapter, str) else list(adapter)
        if len(adapters) != len(batch):
            raise InvalidRequest(f"{len(adapters)} adapters for {len(batch)} prompts", "adapter")
        for tokens, its_params, its_adapter in zip(batch, each, adapters, strict=True):
            self._engine.info.check(tokens, its_params)
            self._engine.info.adapter_number(its_adapter)

        generations = [Generation(tokens, []) for tokens in batch]
        open_choices: dict[int, _Choice] = {}
        try:
            for generation, its_params, its_adapter in zip(generations, each, adapters, strict=True):
                text = TextStream(self._tokenizer, its_params)
                for index in range(its_params.n):
                    generation.outputs.append(Completion(index, logprobs=None if its_params.logprobs is None else []))
                    tokens, ends = generation.prompt_token_ids, self._tokenizer.end_tokens
                    request = Request(next(self._ids), tokens, its_params, ends, choice=index, adapter=its_adapter)
                    open_choices[request.id] = _Choice(generation, generation.outputs[-1], text.fresh())
                    self._engine.submit(request)
            with _torch_settings(self._threads), _bar(len(open_choices), "Generating", use_tqdm) as bar:
                self._run(open_choices, bar.update)
        finally:
            for request_id in open_choices:
                self._engine.abort(request_id)
        return generations

    def chat(
        self,
        messages: Chat | Sequence[Chat],
        sampling_params: Params = None,
        use_tqdm: bool | None = None,
        adapter: Adapters = None,
        **settings: Any,
    ) -> list[Generation]:
        """Answer one chat or several. `settings` are those of `chat_tokens`."""
        self._engine.info.require("generate")
        chats = [messages] if messages and isinstance(messages[0], Mapping) else messages
        prompts = [chat_tokens(cast(Chat, chat), self._tokenizer, **settings) for chat in chats]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm, adapter=adapter)

    def embed(
        self, prompts: Prompt | Sequence[Prompt], *, use_tqdm: bool | None = None, **settings: Any
    ) -> list[Embedding]:
        """`settings` are the fields of `PoolingParams`."""
        self._engine.info.require("embed")
        inputs = [content_of(prompt) for prompt in as_batch(prompts)]
        work = Pooler(self._engine.info, self._tokenizer).embed(inputs, PoolingParams(**settings))
        vectors = zip(work.requests, self._pool(work, use_tqdm).tolist(), strict=True)
        return [Embedding(list(request.prompt), vector) for request, vector in vectors]

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        use_tqdm: bool | None = None,
        **settings: Any,
    ) -> list[float]:
        """How well each document answers the query, or its own query. `settings` are as in `embed`."""
        self._engine.info.require("score")
        queries, documents = ([texts] if isinstance(texts, str) else texts for texts in (queries, documents))
        work = Pooler(self._engine.info, self._tokenizer).score(queries, documents, PoolingParams(**settings))
        return self._pool(work, use_tqdm).tolist()

    def close(self) -> None:
        """Stop the engine's threads. Dropping the object does the same."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pool(self, work: Work, use_tqdm: bool | None) -> np.ndarray:
        requests = [replace(request, id=next(self._ids)) for request in work.requests]
        pooled = {request.id: b"" for request in requests}
        try:
            for request in requests:
                self._engine.submit(request)
            with _torch_settings(self._threads), _bar(len(requests), "Reading", use_tqdm) as bar:
                while self._engine.busy:
                    for output in (output for output in self._engine.step() if output.id in pooled):
                        if output.pooled is None:
                            raise PaleyError(str(output.error))
                        pooled[output.id] = output.pooled
                        bar.update()
        finally:
            for request in requests:
                self._engine.abort(request.id)
        return work.finish(list(pooled.values()))

    def _run(self, open_choices: dict[int, _Choice], ended: Callable[[], object]) -> None:
        while self._engine.busy:
            for output in self._engine.step():
                if choice := open_choices.get(output.id):
                    choice.take(output)
                    if choice.completion.finish_reason:
                        self._engine.abort(output.id)
                        del open_choices[output.id]
                        ended()


def _bar(total: int, label: str, shown: bool | None) -> tqdm:
    """With None, tqdm draws only on a terminal."""
    return tqdm(total=total, desc=label, disable=shown if shown is None else not shown)


@contextmanager
def _torch_settings(threads: int) -> Iterator[None]:
    """The engine has PyTorch's global settings as it needs them, and the caller's program gets its own back."""
    callers_threads, callers_dtype = torch.get_num_threads(), torch.get_default_dtype()
    set_torch_threads(threads)
    torch.set_default_dtype(torch.float32)
    try:
        with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
            yield
    finally:
        torch.set_num_threads(callers_threads)
        torch.set_default_dtype(callers_dtype)

"""A model's side of a chat, without weights or a server: what its grammar allows, and how its tokens are read."""

import json

import numpy as np
from tokenizers import AddedToken, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from paley.checkpoint import Checkpoint
from paley.messages import Output, Request
from paley.params import SamplingParams
from paley.sampling.grammar import Grammars
from paley.text.detokenizer import TextStream
from paley.text.tokenizer import Tokenizer
from paley_server.options.settings import ApiSettings
from paley_server.pipeline.parts import join
from paley_server.pipeline.plan import Planner
from paley_server.pipeline.template import ChatTemplate
from paley_server.protocol.openai import ChatRequest

END = "<|the end|>"
PARAMS = SamplingParams()


class Vocabulary:
    """Bytes, and `tags` as special tokens. `pieces` are ordinary tokens, which no text is encoded to."""

    def __init__(self, folder, tags=(), pieces=()):
        letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        spelled = sorted(letters.alphabet()) + [letters.pre_tokenize_str(piece)[0][0] for piece in pieces]
        backend = Backend(models.BPE({text: id for id, text in enumerate(dict.fromkeys(spelled))}, []))
        backend.pre_tokenizer = letters
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens([AddedToken(tag, normalized=False) for tag in (END, *tags)])
        backend.save(str(folder / "tokenizer.json"))
        self.size = backend.get_vocab_size()
        self.tokenizer = Tokenizer(
            PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=END, eos_token=END), {}, {}
        )
        self.grammars = Grammars(Checkpoint(folder), self.size)

    def model(self, chat_template="{{ messages[-1].content }}", **settings):
        return Model(self, ChatTemplate(self.tokenizer, ApiSettings(chat_template=chat_template, **settings)))


class Model:
    def __init__(self, vocabulary, template):
        self.vocabulary = vocabulary
        self.template = template

    def prompt(self, messages, **body):
        return self.template.render(ChatRequest.model_validate({"messages": messages, **body}))

    def turn(self, prompt="Hi", **body):
        """The answer that follows the text `prompt`, for a request with these fields."""
        request = ChatRequest.model_validate({"messages": [{"role": "user", "content": "Hi"}], **body})
        return Turn(self.vocabulary, Planner(self.vocabulary.tokenizer, self.template).plan_chat(request, prompt))


class Turn:
    def __init__(self, vocabulary, plan):
        self.plan = plan
        self._vocabulary = vocabulary
        self._tokenizer = vocabulary.tokenizer
        self._ends = self._tokenizer.end_tokens | plan.end_tokens
        self._request = Request(0, [0], PARAMS, self._ends, grammar=plan.build_grammar and plan.build_grammar())

    def read(self, said):
        """The reasoning, the text and the calls of a text or a list of tokens."""
        tokens = self._tokenizer.encode(said) if isinstance(said, str) else said
        reader = self.plan.new_reader(TextStream(self._tokenizer, PARAMS, self._ends, self.plan.tag_tokens))
        parts = join(reader.read(Output(0, tokens, finish_reason="stop")).parts)
        reasoning, text = ("".join(part.text for part in parts if part.kind == kind) for kind in ("reasoning", "text"))
        return reasoning, text, [(part.call.name, json.loads(part.text)) for part in parts if part.call]

    def admits(self, text):
        constraint = self._vocabulary.grammars.start(self._request)
        for token in self._tokenizer.encode(text + END):
            if token not in self._allowed(constraint):
                return False
            if token in self._ends:
                return True
            constraint.advance(token)
        raise AssertionError("the end token was not encoded")

    def ramble(self, draw, longest=1000):
        """Tokens that the grammar allows, half of them from those that could close something. None if too many."""
        constraint, tokens = self._vocabulary.grammars.start(self._request), []
        closers = {*self._tokenizer.encode("\"'}]),<>\n\\"), *range(256, self._vocabulary.size)}
        while len(tokens) < longest:
            allowed = self._allowed(constraint)
            token = draw.choice((draw.random() < 0.5 and [id for id in allowed if id in closers]) or allowed)
            if token in self._ends:
                return tokens
            tokens.append(token)
            constraint.advance(token)
        return None

    def _allowed(self, constraint):
        if (mask := constraint.mask()) is None:
            return list(range(self._vocabulary.size))
        return np.flatnonzero(
            np.unpackbits(mask.view(np.uint8), count=self._vocabulary.size, bitorder="little")
        ).tolist()


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}

"""A checkpoint's tokenizer: the reference's ids, and the true bytes of each token."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self

from paley.checkpoint import Checkpoint
from paley.options import EngineOptions
from paley.text.sources import gguf_vocabulary, load_files, tokenizer_source, wrap_vocabulary

BAN_KEYS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")

# Byte-level vocabularies write a visible Latin-1 byte as itself and number the others from U+0100.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


class Tokenizer:
    """Safe to share between threads. `reference` is the transformers tokenizer, which also renders chats."""

    def __init__(self, reference: Any, config: Mapping[str, Any], generation_config: Mapping[str, Any]) -> None:
        self.reference = reference
        self.generation_config = generation_config
        self.backend = reference.backend_tokenizer
        # tokenizer.json may carry settings left over from training.
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: id for id, token in added.items()}
        self.special_tokens = frozenset(id for id, token in added.items() if token.special)
        self.end_tokens = end_tokens_of(
            {"eos_token_id": reference.eos_token_id}, config, config.get("text_config") or {}, generation_config
        )
        self._bos = reference.bos_token_id
        self._adds_bos = self.backend.encode("").ids[:1] == [self._bos]
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_length = len(self.decode(self._anchor))
        self._bytes: dict[int, bytes] = {}

    @classmethod
    def load(cls, options: EngineOptions, *, without_torch: bool = False) -> Self:
        """`without_torch` bars PyTorch from this process for good: transformers would import it for nothing."""
        return cls.of(Checkpoint.open(options), without_torch=without_torch)

    @classmethod
    def of(cls, checkpoint: Checkpoint, *, without_torch: bool = False) -> Self:
        source = tokenizer_source(checkpoint)
        if without_torch:
            os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        own = gguf_vocabulary(checkpoint)
        vocabulary = own if source is checkpoint else gguf_vocabulary(source)
        reference = wrap_vocabulary(vocabulary) if vocabulary else load_files(source)
        if own:  # files beside it may belong to any other model
            reference.chat_template = reference.chat_template or own.chat_template
            return cls(reference, checkpoint.options.hf_overrides, own.generation_config)
        config = checkpoint.json("config.json") | dict(checkpoint.options.hf_overrides)
        older = {key: config[key] for key in BAN_KEYS if config.get(key)}  # from before generation_config.json
        tokenizer = cls(reference, config, checkpoint.json("generation_config.json") or older)
        source.require_unchanged()
        return tokenizer

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the batch calls release the GIL.
        ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        doubled = add_special_tokens and self._adds_bos and ids[1:2] == [self._bos]
        return ids[1:] if doubled else ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self.backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0]

    def token_bytes(self, id: int) -> bytes:
        """What a token adds to a text, which may be part of a character. Padding ids add nothing."""
        if (known := self._bytes.get(id)) is None:
            known = self._bytes[id] = self._spell(id)
        return known

    def token_text(self, id: int) -> str:
        return self.token_bytes(id).decode(errors="replace")

    def _spell(self, id: int) -> bytes:
        # After another token, so that a decoder which trims the start of a text keeps this one's space.
        text: str = self.backend.decode([*self._anchor, id], skip_special_tokens=False)[self._anchor_length :]
        if "\ufffd" in text:
            piece = self.backend.id_to_token(id)
            if re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):
                return bytes.fromhex(piece[3:5])
            if all(letter in _BYTE_OF for letter in piece):
                return bytes(_BYTE_OF[letter] for letter in piece)
        return text.encode()


def end_tokens_of(*configs: Mapping[str, Any]) -> frozenset[int]:
    """The union of each config's `eos_token_id`, which is absent, one id or a list."""
    values = [config.get("eos_token_id") for config in configs]
    ids = [id for value in values for id in (value if isinstance(value, list) else [value])]
    return frozenset(id for id in ids if isinstance(id, int) and id >= 0)

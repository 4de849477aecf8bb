"""A checkpoint's tokenizer: the reference's ids, and the true bytes of each token."""

import os
import re
import sys
from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import tokenizers

from paley.checkpoint import Checkpoint
from paley.errors import LoadError
from paley.options import EngineOptions

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
GPT2 = "openai-community/gpt2"
GPT2_TOKENS = 50257
GPT2_PADDED = 50304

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
        return cls.of(Checkpoint.open(options, weights=False), without_torch=without_torch)

    @classmethod
    def of(cls, checkpoint: Checkpoint, *, without_torch: bool = False) -> Self:
        source = tokenizer_source(checkpoint)
        if without_torch:
            os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        return cls(_load_reference(source), checkpoint.json("config.json"), checkpoint.json("generation_config.json"))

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


def tokenizer_source(checkpoint: Checkpoint) -> Checkpoint:
    """That of `--tokenizer`, else the model's own, else GPT-2's for a bare ckpt.pt with that vocabulary."""
    source = _named(checkpoint.options.tokenizer, checkpoint)
    if any((source.folder / file).exists() for file in VOCABULARY_FILES):
        return source
    bare = source is checkpoint and not (source.folder / "config.json").exists()
    if bare and Checkpoint.open(checkpoint.options).config["vocab_size"] in (GPT2_TOKENS, GPT2_PADDED):
        return _named(GPT2, checkpoint)
    name = source.options.model
    raise LoadError(f"{name} has no tokenizer ({', '.join(VOCABULARY_FILES)}); name one with --tokenizer")


def saved_tokenizer(checkpoint: Checkpoint) -> str | None:
    """The text of tokenizer.json, where it can be had without transformers."""
    file = tokenizer_source(checkpoint).folder / "tokenizer.json"
    return file.read_text(encoding="utf-8-sig") if file.exists() else None


def tokens_with_text(checkpoint: Checkpoint) -> int:
    """Training pads the vocabulary to a round size, and only the tokenizer knows where the padding starts."""
    size: int = checkpoint.config["vocab_size"]
    file = _named(checkpoint.options.tokenizer, checkpoint).folder / "tokenizer.json"
    if file.is_file():
        return min(size, max(tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig")).get_vocab().values()) + 1)
    return GPT2_TOKENS if size == GPT2_PADDED else size


def _named(name: str | None, model: Checkpoint) -> Checkpoint:
    if name in (None, model.options.model):
        return model
    return Checkpoint.open(replace(model.options, model=str(name), revision=None), weights=False)


def _load_reference(source: Checkpoint) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig

    folder = source.folder
    fields = source.json("config.json")
    try:
        # The config and the name help to pick the tokenizer's class. transformers need not know the model's type.
        config = AutoConfig.for_model(**fields) if fields.get("model_type") in CONFIG_MAPPING else PreTrainedConfig()
        config.name_or_path = source.options.model
        reference = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # the loaders raise every kind, the bare Exception among them
        for file in sorted(folder.glob("*.json")):
            if file.name.startswith(("tokenizer", "vocab", "special", "added")) and file.read_bytes().startswith(
                BOM_UTF8
            ):
                raise LoadError(f"{file} starts with a byte order mark: save it as UTF-8 without BOM") from error
        raise LoadError(f"cannot load the tokenizer in {folder}: {' '.join(str(error).split())}") from error
    if not hasattr(reference, "backend_tokenizer"):
        raise LoadError(f"{type(reference).__name__} has no `tokenizers` back end; name another with --tokenizer")
    return reference

"""The tokenizer, chat template and generation settings in a GGUF file's metadata. It needs no PyTorch."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from paley.checkpoint.containers.gguf.header import read_gguf
from paley.errors import LoadError
from paley.text.splitting import SPLITTINGS

SPACE = "▁"  # SentencePiece's
ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
# A file names one end token, where generation_config.json listed several. The others are known by their spelling.
END_SPELLINGS = frozenset(
    (
        *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
        *("<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
        *("<\uff5cend▁of▁sentence\uff5c>", "[EOS]", "[EOT]", "[e~["),
    )
)
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
REMEDY = "name the original model with --tokenizer"


class GgufVocabulary:
    def __init__(self, files: list[Path]) -> None:
        self.file = files[0]
        self.metadata: Mapping[str, Any] = read_gguf(files).metadata
        self.kind = self._get("model")
        self.tokens: list[str] = self._list("tokens", str, [])
        self.types: list[int] = self._list("token_type", int, [TokenType.NORMAL] * len(self.tokens))
        if len(self.types) != len(self.tokens):
            raise LoadError(f"{self.file} has {len(self.types)} token types for its {len(self.tokens)} tokens")

    def tokenizer(self) -> tokenizers.Tokenizer:
        if self.kind not in ("gpt2", "llama", "gemma4"):
            raise LoadError(f"{self.file} has a tokenizer of the kind {self.kind!r}, which is not supported: {REMEDY}")
        try:
            tokenizer = self._byte_level() if self.kind == "gpt2" else self._sentencepiece()
        except LoadError:
            raise
        except Exception as error:  # the library raises the bare Exception
            raise LoadError(f"the tokenizer in {self.file} is damaged: {error}") from None
        tokenizer.add_tokens([self._added(id) for id, kind in enumerate(self.types) if kind in ADDED])
        return tokenizer

    @property
    def special_tokens(self) -> dict[str, str]:
        """By the names that templates use."""
        keys = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
        return {name: self.tokens[id] for name, key in keys.items() if (id := self._id(key)) is not None}

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        prefix = "tokenizer.chat_template"
        named = {key.removeprefix(f"{prefix}."): v for key, v in self.metadata.items() if key.startswith(f"{prefix}.")}
        default = self.metadata.get(prefix)
        if not all(isinstance(template, str) for template in (default or "", *named.values())):
            raise LoadError(f"{self.file} has a {prefix} that is not text")
        return {"default": default or "", **named} if named else default

    @property
    def generation_config(self) -> dict[str, Any]:
        spelled = {token for token in END_SPELLINGS & self._ids.keys() if self.types[self._ids[token]] in ADDED}
        if "<|return|>" in spelled:
            spelled.discard("<|end|>")  # in gpt-oss it ends one message of an answer
        ends = {self._ids[token] for token in spelled} | {self._id(key) for key in ("eos", "eot", "eom")}
        config: dict[str, Any] = {"eos_token_id": sorted(id for id in ends if id is not None)}
        for key, name in SAMPLING.items():
            if isinstance(value := self.metadata.get(f"general.sampling.{key}"), int | float):
                config[name] = round(value, 6)  # it was stored in 32 bits
        if suppressed := self._list("suppress_tokens", int, []):
            config["suppress_tokens"] = suppressed
        return config

    @cached_property
    def _ids(self) -> dict[str, int]:
        """Without the placeholders that pad the vocabulary to the embedding's size, which have no text."""
        count = len(self.tokens)
        while count and self.types[count - 1] == TokenType.UNUSED:
            count -= 1
        return {self.tokens[id]: id for id in reversed(range(count))}

    def _byte_level(self) -> tokenizers.Tokenizer:
        name = self._get("pre")
        if not isinstance(name, str) or name not in SPLITTINGS:
            raise LoadError(f"{self.file} has tokenizer.ggml.pre {name!r}, which is not supported: {REMEDY}")
        splitting = SPLITTINGS[name]
        tokenizer = tokenizers.Tokenizer(models.BPE(self._ids, self._merges(), ignore_merges=splitting.whole_words))
        if self._get("normalizer.nfc", splitting.composed):
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        self._frame(tokenizer, self._get("add_bos_token", splitting.starts_with_bos))
        return tokenizer

    def _sentencepiece(self) -> tokenizers.Tokenizer:
        if self._get("remove_extra_whitespaces"):
            raise LoadError(
                f"{self.file} sets tokenizer.ggml.remove_extra_whitespaces, which is not supported: {REMEDY}"
            )
        merges = self._merges() if self.kind == "gemma4" else self._merges_by_score()
        unknown = self.special_tokens.get("unk_token")
        model = models.BPE(self._ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        tokenizer = tokenizers.Tokenizer(model)
        prefixed = self._get("add_space_prefix", self.kind == "llama")
        scheme = self._get("metaspace.prepend_scheme")
        if prefixed and scheme is None:  # as SentencePiece does with each piece of text between special tokens
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
        else:
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme if prefixed else "never", split=False)
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)] if prefixed else steps)
        # Gemma 4 needs its first token, and its earliest files say otherwise.
        self._frame(tokenizer, self.kind == "gemma4" or self._get("add_bos_token", True))
        return tokenizer

    def _merges(self) -> list[tuple[str, str]]:
        """Each is two tokens with a space between them."""
        if not (merges := self._list("merges", str, [])):
            raise LoadError(f"{self.file} has no tokenizer.ggml.merges: {REMEDY}")
        return [(merge[: (space := merge.index(" ", 1))], merge[space + 1 :]) for merge in merges]

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the piece with the best score, and of equals the leftmost."""
        scores = self._list("scores", int | float, [])
        if len(scores) != len(self.tokens):
            raise LoadError(f"{self.file} has {len(scores)} scores for its {len(self.tokens)} tokens")
        ids = self._ids
        # Of equals, the longer left part comes first, which is how a run grows from its left.
        ranked = [
            (-scores[id], -cut, -len(token), token)
            for token, id in ids.items()
            if self.types[id] == TokenType.NORMAL
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        ]
        return [(token[:-cut], token[-cut:]) for _, cut, _, token in sorted(ranked)]

    def _frame(self, tokenizer: tokenizers.Tokenizer, add_bos: bool) -> None:
        bos = self._id("bos") if add_bos else None
        eos = self._id("eos") if self._get("add_eos_token") else None
        ends = {name: id for name, id in (("bos", bos), ("eos", eos)) if id is not None}
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[name for name in ("bos", "$A", "eos") if name in (*ends, "$A")],
            special_tokens=[{"id": name, "ids": [id], "tokens": [self.tokens[id]]} for name, id in ends.items()],
        )

    def _added(self, id: int) -> AddedToken:
        token = self.tokens[id]
        # The file has no place for this: Phi-3's markers swallow the white space that follows them.
        is_phi3 = self.kind == "llama" and self.metadata.get("general.architecture") in ("phi3", "phimoe")
        strips = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
        return AddedToken(token, rstrip=strips, normalized=False, special=self.types[id] != TokenType.USER_DEFINED)

    def _id(self, role: str) -> int | None:
        default = {"unknown": 0, "bos": 1, "eos": 2}.get(role) if self.kind == "llama" else None
        id = self._get(f"{role}_token_id", default)
        return id if isinstance(id, int) and 0 <= id < len(self.tokens) else None  # some writers store -1 for none

    def _get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"tokenizer.ggml.{key}", default)

    def _list(self, key: str, kind: Any, default: list[Any]) -> list[Any]:
        values = self._get(key, default)
        if not isinstance(values, list) or not all(isinstance(value, kind) for value in values[:1]):  # all are alike
            raise LoadError(f"{self.file} is damaged: its tokenizer.ggml.{key} is of the wrong type")
        return values

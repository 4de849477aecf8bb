"""Finds the tokenizer that goes with a checkpoint, and loads it from whatever files it was saved in."""

import json
from codecs import BOM_UTF8
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from paley.checkpoint import Checkpoint, containers
from paley.errors import LoadError
from paley.text.tekken import load_tekken

if TYPE_CHECKING:
    from paley.text.gguf_vocabulary import GgufVocabulary

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "vocab.txt")
PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
GPT2 = "openai-community/gpt2"
GPT2_TOKENS = 50257
GPT2_PADDED = 50304


def tokenizer_source(checkpoint: Checkpoint) -> Checkpoint:
    """That of `--tokenizer`, else the model's own, else GPT-2's for a bare ckpt.pt with that vocabulary."""
    source = _named(checkpoint.options.tokenizer, checkpoint)
    if source.container is containers.GGUF or any((source.folder / file).exists() for file in VOCABULARY_FILES):
        return source
    bare = source is checkpoint and checkpoint.container is containers.NGPT
    if bare and checkpoint.config["vocab_size"] in (GPT2_TOKENS, GPT2_PADDED):
        return _named(GPT2, checkpoint)
    name = source.options.model
    raise LoadError(f"{name} has no tokenizer ({', '.join(VOCABULARY_FILES)}); name one with --tokenizer")


def gguf_vocabulary(checkpoint: Checkpoint) -> "GgufVocabulary | None":
    if checkpoint.container is not containers.GGUF:
        return None
    from paley.text.gguf_vocabulary import GgufVocabulary  # which imports NumPy

    return GgufVocabulary(checkpoint.files)


def saved_tokenizer(checkpoint: Checkpoint) -> str | None:
    """The text of tokenizer.json, where it can be had without transformers."""
    source = tokenizer_source(checkpoint)
    if vocabulary := gguf_vocabulary(source):
        return vocabulary.tokenizer().to_str()
    file = source.folder / "tokenizer.json"
    if not file.exists():
        return None
    saved = source.json(file.name)
    # transformers adds those that only tokenizer_config.json lists.
    added = {token["id"]: token for token in saved.get("added_tokens", ())}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    for id, token in (source.json("tokenizer_config.json").get("added_tokens_decoder") or {}).items():
        added.setdefault(int(id), flags | token | {"id": int(id)})
    return json.dumps(saved | {"added_tokens": [added[id] for id in sorted(added)]})


def tokens_with_text(checkpoint: Checkpoint) -> int:
    """Training pads the vocabulary to a round size, and only the tokenizer knows where the padding starts."""
    size: int = checkpoint.config["vocab_size"]
    file = _named(checkpoint.options.tokenizer, checkpoint).folder / "tokenizer.json"
    if file.is_file():
        return min(size, max(tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig")).get_vocab().values()) + 1)
    return GPT2_TOKENS if size == GPT2_PADDED else size


def wrap_vocabulary(vocabulary: "GgufVocabulary") -> Any:
    from transformers import TokenizersBackend

    settings = {"chat_template": vocabulary.chat_template, **vocabulary.special_tokens}
    return TokenizersBackend(tokenizer_object=vocabulary.tokenizer(), **settings)


def load_files(source: Checkpoint) -> Any:
    """transformers' tokenizer, from the files in a folder."""
    folder = source.folder
    for file in sorted(folder.glob("*.json")):
        if file.name.startswith(("tokenizer", "vocab", "special", "added")) and file.read_bytes().startswith(BOM_UTF8):
            raise LoadError(f"{file} starts with a byte order mark: save it as UTF-8 without BOM")
    try:
        reference = _from_pretrained(source)
    except LoadError:
        raise
    except Exception as error:  # the loaders raise every kind, the bare Exception among them
        raise LoadError(f"cannot load the tokenizer in {folder}: {' '.join(str(error).split())}") from error
    if not hasattr(reference, "backend_tokenizer"):
        raise LoadError(f"{type(reference).__name__} has no `tokenizers` back end; name another with --tokenizer")
    for name in PROCESSOR_FILES:
        reference.chat_template = reference.chat_template or source.json(name).get("chat_template")
    return reference


def _from_pretrained(source: Checkpoint) -> Any:
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig, TokenizersBackend

    folder = source.folder
    present = [name for name in VOCABULARY_FILES if (folder / name).exists()]
    settings = source.json("tokenizer_config.json")
    if present == ["tekken.json"]:
        return load_tekken(source)
    unset = {}
    if settings.get("added_tokens_decoder", {}) is None:  # mistral.rs writes null, on which transformers fails
        added = source.json("tokenizer.json").get("added_tokens", ())
        unset["added_tokens_decoder"] = {token.pop("id"): token for token in added}
    if "tokenizer.json" in present and settings.get("tokenizer_class") in GENERIC_CLASSES:
        return TokenizersBackend.from_pretrained(folder, **unset)  # AutoTokenizer may overrule this class

    # The config and the name help to pick the tokenizer's class. transformers need not know the model's type.
    saved = source.json("config.json")
    known = saved.get("model_type") in CONFIG_MAPPING
    config = CONFIG_MAPPING[saved["model_type"]]() if known else PreTrainedConfig()
    config.name_or_path = source.options.model
    config.update({key: saved[key] for key in ("tokenizer_class", "model_name") if key in saved})
    reference = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False, **unset)
    if "tokenizer.json" in present and type(reference) is not TokenizersBackend:
        _restore_splitting(reference, folder / "tokenizer.json")
    return reference


def _restore_splitting(reference: Any, file: Path) -> None:
    """A model's tokenizer class takes only the vocabulary from the file, and splits text by its own family's rules."""
    saved = json.loads(file.read_bytes())
    splitting = saved.get("pre_tokenizer") or {}
    if not any(step.get("type") == "ByteLevel" for step in splitting.get("pretokenizers", [splitting])):
        return  # for SentencePiece's kind, tokenizer_config.json has a say too
    model = saved["model"] | {"vocab": {}, "merges": []}
    rules = tokenizers.Tokenizer.from_str(json.dumps(saved | {"model": model, "added_tokens": []}))
    backend = reference.backend_tokenizer
    backend.normalizer = rules.normalizer
    backend.pre_tokenizer = rules.pre_tokenizer
    backend.decoder = rules.decoder
    backend.model.ignore_merges = rules.model.ignore_merges
    if reference.add_prefix_space and splitting["type"] == "ByteLevel":
        backend.pre_tokenizer.add_prefix_space = True


def _named(name: str | None, model: Checkpoint) -> Checkpoint:
    if name in (None, model.options.model):
        return model
    return Checkpoint.open(replace(model.options, model=str(name), revision=None, hf_overrides={}))

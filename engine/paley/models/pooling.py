"""Reads how a model's hidden states become one vector: from sentence-transformers' files, and `--pooler-config`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from paley.checkpoint import Checkpoint, containers
from paley.checkpoint.files import read_json
from paley.errors import LoadError
from paley.messages import Pooling
from paley.models.config import Config
from paley.models.families import ENCODERS

MODES = {  # by their switches in older files, in the order in which their vectors are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
VLLM_MODES = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
SIMILARITIES = {name: name for name in ("cosine", "dot", "euclidean", "manhattan")} | {"dot_product": "dot"}
IS_SIGMOID = {
    **dict.fromkeys(("torch.nn.modules.activation.Sigmoid", "torch.nn.Sigmoid"), True),
    **dict.fromkeys(("torch.nn.modules.linear.Identity", "torch.nn.Identity"), False),
}
MODULES = ["Transformer", "Pooling", "Normalize"]
INPUT_FILES = tuple(f"sentence_{name}_config.json" for name in ("bert", "roberta", "camembert", "xlm-roberta"))
MODEL_FILE = "config_sentence_transformers.json"
PLAIN_TEXT = [
    {"text": {"method": "forward", "method_output_name": output}} for output in ("last_hidden_state", "logits")
]


class _File(Config):
    """The settings of one file, of which a refusal gives the name."""

    def __init__(self, name: str, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.name = name

    def refusal(self, key: str) -> LoadError:
        return LoadError(f"{self.name} sets {key} to {self.get(key)!r:.120}, which Paley does not implement")

    def pick(self, key: str, choices: Mapping[str, Any], default: Any) -> Any:
        if self.get(key) is None:
            return default
        if not isinstance(self.get(key), str) or self.get(key) not in choices:
            raise self.refusal(key)
        return choices[self.get(key)]

    def allow(self, *known: str, **usual: list[Any]) -> None:
        """Any other setting must be empty, or have one of its `usual` values."""
        for key, value in self.values.items():
            if key not in known and value not in (None, {}, *usual.get(key, ())):
                raise self.refusal(key)


def pools(checkpoint: Checkpoint) -> bool:
    """Whether the model gives vectors or scores, and not text."""
    options = checkpoint.options
    if options.runner != "auto":
        return options.runner == "pooling"
    is_bert = str(checkpoint.config.get("model_type")) in ENCODERS
    is_encoder = is_bert and not _is_class(checkpoint, "LMHeadModel", "ForCausalLM")
    return is_encoder or bool(options.pooler_config) or _has_modules(checkpoint)


def read_pooling(checkpoint: Checkpoint) -> Pooling:
    config = Config(checkpoint.config)
    modules = _modules(checkpoint)
    model = _File(MODEL_FILE, checkpoint.json(MODEL_FILE) if modules else {})
    model.pick("model_type", dict.fromkeys(("SentenceTransformer", "CrossEncoder")), None)
    pooling = _with_inputs(Pooling(()), checkpoint, model)
    asked = _File("--pooler-config", checkpoint.options.pooler_config)
    # A model that was tuned from a classifier may still name that class.
    if _is_class(checkpoint, "ForSequenceClassification") and len(modules) < 2:
        asked.allow("use_activation")
        sigmoid = _asked_activation(asked, _ends_in_sigmoid(config, model))
        return replace(pooling, modes=("cls",), scores=True, activation=sigmoid)

    asked.allow("pooling_type", "use_activation", "normalize")
    modes = _modes(checkpoint, modules[1], pooling) if len(modules) > 1 else ()
    if mode := asked.pick("pooling_type", VLLM_MODES, None):
        modes = (mode,)
    if not modes:
        raise LoadError(
            f"{checkpoint.options.model} has no modules.json that says how to pool its tokens. Say which of "
            f"""{", ".join(VLLM_MODES)} it was trained for, as in --pooler-config '{{"pooling_type": "MEAN"}}'"""
        )
    if len(modules) > 2:
        name = f"{modules[2]}/config.json"
        vector = ["sentence_embedding"]
        _File(name, checkpoint.json(name)).allow(module_input_name=vector, module_output_name=vector)
    return replace(
        pooling,
        modes=modes,
        activation=_asked_activation(asked, len(modules) != 2),  # with no files, vLLM normalizes
        similarity=model.pick("similarity_fn_name", SIMILARITIES, "cosine"),
        cut_to=model.optional_size("truncate_dim"),
        dimensions=tuple(config.items("matryoshka_dimensions")),
    )


def _is_class(checkpoint: Checkpoint, *suffixes: str) -> bool:
    return any(str(name).endswith(suffixes) for name in Config(checkpoint.config).items("architectures"))


def _has_modules(checkpoint: Checkpoint) -> bool:
    """Files beside a GGUF file may belong to any other model."""
    return checkpoint.container is not containers.GGUF and (checkpoint.folder / "modules.json").exists()


def _modules(checkpoint: Checkpoint) -> list[str]:
    """The folders of as many of `MODULES` as the model has."""
    if not _has_modules(checkpoint):
        return []
    entries = read_json(checkpoint.folder / "modules.json", list)
    for place, entry in enumerate(entries):
        kind, folder = (entry.get(key) if isinstance(entry, dict) else None for key in ("type", "path"))
        if not isinstance(kind, str) or not isinstance(folder, str) or "/" in folder or folder == "..":
            raise LoadError(f"modules.json has an entry without a type and a folder's name: {entry!r:.120}")
        if not kind.startswith("sentence_transformers.") or [kind.rpartition(".")[2]] != MODULES[place : place + 1]:
            raise LoadError(
                f"modules.json has {kind:.120} in place {place}, and Paley implements only {', '.join(MODULES)}, "
                "in that order. To serve a decoder's text, add --runner generate"
            )
        if place == 0 and folder:
            raise LoadError(f"modules.json puts the model in {folder:.120}: move its files up, and empty that path")
    return [entry["path"] or "." for entry in entries]


def _with_inputs(pooling: Pooling, checkpoint: Checkpoint, model: _File) -> Pooling:
    name = next((name for name in INPUT_FILES if checkpoint.json(name)), INPUT_FILES[0])
    inputs = _File(name, checkpoint.json(name) if _has_modules(checkpoint) else {})
    inputs.allow(
        "max_seq_length",
        "do_lower_case",
        "unpad_inputs",
        transformer_task=["feature-extraction", "sequence-classification"],
        modality_config=PLAIN_TEXT,
        module_output_name=["token_embeddings", "scores"],
    )
    prompts = model.section("prompts").values
    if not all(isinstance(prompt, str | None) for prompt in prompts.values()):
        raise model.refusal("prompts")
    prompts = {name: prompt or "" for name, prompt in prompts.items()}
    # A tokenizer with no limit states 1e30.
    stated = Config(checkpoint.json("tokenizer_config.json")).optional_number("model_max_length")
    return replace(
        pooling,
        max_length=inputs.optional_size("max_seq_length") or (int(stated) if stated else None),
        lower_case=inputs.flag("do_lower_case"),
        prompts=prompts,
        default_prompt=model.pick("default_prompt_name", prompts, ""),
    )


def _modes(checkpoint: Checkpoint, folder: str, pooling: Pooling) -> tuple[str, ...]:
    name = f"{folder}/config.json"
    file = _File(name, read_json(checkpoint.folder / name))
    file.allow(*MODES, "pooling_mode", "embedding_dimension", "word_embedding_dimension", "include_prompt")
    modes = file.get("pooling_mode") or [mode for switch, mode in MODES.items() if file.flag(switch)] or "mean"
    modes = modes if isinstance(modes, list) else [modes]
    if not all(mode in MODES.values() for mode in modes):
        raise file.refusal("pooling_mode")
    if file.get("include_prompt") is False and any(pooling.prompts.values()) and modes != ["lasttoken"]:
        raise file.refusal("include_prompt")
    return tuple(modes)


def _ends_in_sigmoid(config: Config, model: _File) -> bool:
    """Each place in which a release of sentence-transformers has kept the function overrules those before it."""
    oldest = _File("config.json", config.values).pick("sbert_ce_default_activation_function", IS_SIGMOID, True)
    older = _File("config.json", config.section("sentence_transformers").values)
    return model.pick("activation_fn", IS_SIGMOID, older.pick("activation_fn", IS_SIGMOID, oldest))


def _asked_activation(asked: _File, default: bool) -> bool:
    return next((asked.flag(key) for key in ("use_activation", "normalize") if asked.get(key) is not None), default)

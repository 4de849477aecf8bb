"""Tiny random models that embed or score, in the folders that sentence-transformers has published since release 2."""

import json

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from tests import tiny

LIMIT = 100  # tokens: more than a segment of the CPU's attention, and fewer than the models' positions
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
TEXTS = ["", "a", "Rain at sea", "the <pad> in a text", "north " * 15, "Ends at a page.", "Élan, 3 times!"]


def write(folder, model_type="bert", *, scores=False, pooling=None, normalize=True, **settings):
    sizes = tiny.SIZES | {"max_position_embeddings": 130, "pad_token_id": 1}
    config = AutoConfig.for_model(model_type, **sizes | {"num_labels": 1} | settings)
    model = (AutoModelForSequenceClassification if scores else AutoModel).from_config(config)
    tiny.randomize(model.named_parameters())
    model.save_pretrained(folder)
    _write_tokenizer(folder, typed=model_type == "bert")
    if not scores:
        write_modules(folder, "Transformer", "Pooling", *["Normalize"] * normalize)
        save(folder / "sentence_bert_config.json", {"max_seq_length": LIMIT, "do_lower_case": False})
        pooling = pooling or {"pooling_mode_mean_tokens": True}
        save(folder / "1_Pooling/config.json", {"word_embedding_dimension": config.hidden_size, **pooling})
    return folder


def save(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))


def write_modules(folder, *kinds):
    entries = [
        {
            "idx": at,
            "name": str(at),
            "path": f"{at}_{kind}" if at else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for at, kind in enumerate(kinds)
    ]
    save(folder / "modules.json", entries)


def _write_tokenizer(folder, typed):
    """A token for each printable character, so that a text's length is plain to see."""
    vocabulary = {token: id for id, token in enumerate([*SPECIAL, *map(chr, range(32, 127))])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.normalizer = normalizers.NFD()
    tokenizer.pre_tokenizer = pre_tokenizers.FixedLength(1)
    tokenizer.add_special_tokens(SPECIAL)
    framing = processors.BertProcessing if typed else processors.RobertaProcessing
    tokenizer.post_processor = framing(("</s>", 2), ("<s>", 0))
    names = ["input_ids", "attention_mask", *["token_type_ids"] * typed]
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", model_max_length=120, model_input_names=names
    )
    wrapped.save_pretrained(folder)


@torch.no_grad()
def hidden_states(folder, texts, **encoding):
    """transformers', of each text by itself."""
    model = AutoModel.from_pretrained(folder, dtype=torch.float32)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    return [model(**tokenizer(text, return_tensors="pt", **encoding)).last_hidden_state[0] for text in texts]


def mean_vectors(folder, texts, **encoding):
    return unit(torch.stack([rows.mean(dim=0) for rows in hidden_states(folder, texts, **encoding)]))


def unit(vectors):
    return torch.nn.functional.normalize(vectors, dim=-1)


@torch.no_grad()
def logits(folder, queries, documents, **encoding):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return model(**tokenizer(queries, documents, padding=True, return_tensors="pt", **encoding)).logits[:, 0]


def assert_close(found, expected, within=2e-5):
    torch.testing.assert_close(torch.as_tensor(found, dtype=torch.float32), expected, atol=within, rtol=0)

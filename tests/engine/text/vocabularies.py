"""Small vocabularies, trained on the spot."""

import io
import json
import random
from functools import cache

import sentencepiece
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

BITS = [
    *(
        "the",
        "The",
        "THE",
        "sea",
        "camelCase",
        "HTMLParser",
        "'s",
        "'LL",
        "'t",
        "naïve",
        "e\u0301",
        "नमस्ते",
        "世界",
        "カナ",
    ),
    *("한글", "1", "20", "1900", "31415", "½", ".", ",", "...", "!?", "/", "$", "_", "(", "🙂", "\u00a0"),
    *(" ", " ", " ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n"),
]


def texts(count, seed=0, also=()):
    draw = random.Random(seed)
    return ["".join(draw.choices([*BITS, *also], k=draw.randint(1, 12))) for _ in range(count)]


@cache
def byte_level():
    """It is trained with no splitting, so that its merges cross every boundary that a wrong rule would move."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts(2000, seed=1), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


@cache
def sentencepiece_model(add_dummy_prefix=True):
    """With the settings of Llama's and Gemma's."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts(1000, seed=1)),
        model_writer=model,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=add_dummy_prefix,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()

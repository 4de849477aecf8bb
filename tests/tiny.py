"""Tiny random checkpoints, written by transformers, which is also the oracle for what they compute.

folder = tiny.write(tmp_path / "model", "qwen3", hidden_size=96)
expected = tiny.logprobs(tiny.oracle(folder), tokens)
"""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 272  # three special tokens, the 256 bytes, and a few pairs of letters
END_TOKEN = 0
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": END_TOKEN,
    "eos_token_id": END_TOKEN,
    "pad_token_id": END_TOKEN,
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write(folder, model_type="llama", *, seed=0, dtype=torch.float32, **settings):
    """Save a model and its tokenizer. `settings` override SIZES, and `...` leaves a key to the config's default."""
    settings = {key: value for key, value in {**SIZES, **settings}.items() if value is not ...}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    randomize(model.named_parameters(), seed)
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(folder)
    return Path(folder)


@torch.no_grad()
def randomize(named_parameters, seed=0):
    """Large enough that every part moves the logits; transformers starts norms at one and biases at zero."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in named_parameters:
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() == 1:
            parameter.add_(noise * 0.2)
        else:
            parameter.copy_(noise * (1.5 if "attn" in name else 1) * parameter.shape[-1] ** -0.5)


def write_tokenizer(folder):
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    merges = [tuple(pair) for pair in ["th", "he", "in", "er", "an", "re", "on", "at", "en", "nd", "Ġt", "Ġa", "Ġs"]]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=special[0], chat_template=CHAT_TEMPLATE)
    wrapped.save_pretrained(folder)


def oracle(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def logprobs(model, tokens):
    """[len(tokens), vocabulary]: row i is the distribution of the token after `tokens[i]`."""
    return model(torch.tensor([tokens]), use_cache=False).logits[0].float().log_softmax(dim=-1)


def prompt(length, seed=0):
    return torch.randint(3, VOCAB_SIZE, (length,), generator=torch.Generator().manual_seed(seed)).tolist()

"""Writes a Llama with SmolLM2's kind of tokenizer as a GGUF file in Q8_0."""

import json

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def write_gguf(source, file, **splitting):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    config = model.config
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = range(len(tokenizer))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    values = {
        "llama.block_count": config.num_hidden_layers,
        "llama.context_length": config.max_position_embeddings,
        "llama.embedding_length": config.hidden_size,
        "llama.feed_forward_length": config.intermediate_size,
        "llama.attention.head_count": config.num_attention_heads,
        "llama.attention.head_count_kv": config.num_key_value_heads,
        "llama.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "llama.rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokenizer.convert_ids_to_tokens(ids),
        "tokenizer.ggml.token_type": [3 if id in tokenizer.all_special_ids else 1 for id in ids],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }
    file.parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(file, "llama", **splitting)
    for key, value in values.items():
        if value:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.requires_grad_(False).named_parameters():
        if name.split(".")[-2] in ("q_proj", "k_proj"):  # the two rows of a rotated pair go side by side
            weight = weight[torch.arange(len(weight)).view(-1, 2, config.head_dim // 2).mT.flatten()]
        kind = Q8_0 if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        stored = names.get_name(name, try_suffixes=(".weight",))
        writer.add_tensor(stored, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file

"""Tiny random models that read images, with transformers' own processor and model as the oracle for each."""

import base64
import copy
import importlib
import io
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests import tiny

FIRST = tiny.VOCAB_SIZE  # the id of the image token; the family's other tokens follow
TEXT = {"vocab_size": 320}
SIGLIP = tiny.VISION | {"image_size": 24, "patch_size": 2}
QWEN_TOKENS = {"image": "<|image_pad|>", "vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
QWEN = {
    "tokens": QWEN_TOKENS,
    "marker": "<|vision_start|><|image_pad|><|vision_end|>",
    "config": {"image_token_id": FIRST, "vision_start_token_id": FIRST + 1, "vision_end_token_id": FIRST + 2},
    "vision": tiny.QWEN_VISION | {"patch_size": 4, "num_position_embeddings": 16},
    "text": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 1, 1]}},
    "classes": ("Qwen3VLProcessor", "Qwen2VLImageProcessorPil"),
    "pixels": {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}},
    "processor": {"video_processor": None},
}
QWEN_VL = QWEN | {
    "vision": QWEN["vision"] | {"depth": 3, "deepstack_visual_indexes": [0, 1]},
    "text": {"num_hidden_layers": 3, "rope_parameters": QWEN["text"]["rope_parameters"] | {"mrope_section": [4, 2, 2]}},
}
GEMMA_TOKENS = {"image": "<soft>", "boi": "<start_of_image>", "eoi": "<end_of_image>"}
GEMMA4 = {
    "tokens": GEMMA_TOKENS | {"audio": "<sound>", "boa": "<start_of_audio>", "eoa": "<end_of_audio>"},
    "marker": "<soft>",
    "config": {"image_token_id": FIRST, "boi_token_id": FIRST + 1, "eoi_token_id": FIRST + 2},
    "vision": tiny.VISION
    | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 256}
    | {"use_clipped_linears": True},
    "text": {"vocab_size_per_layer_input": 320, "pad_token_id": 1},
    "classes": ("Gemma4Processor", "Gemma4ImageProcessorPil"),
    "pixels": {"patch_size": 2, "max_soft_tokens": 70},
    "processor": {"video_processor": None, "feature_extractor": None},
}
FAMILIES = {  # by model_type, with a variant after a dash
    "idefics3": {
        "tokens": {"image": "<image>", "fake": "<fake_token_around_image>", "whole": "<global-img>"}
        | {f"tile{r}{c}": f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2)}
        | {"end": "<end_of_utterance>"},
        "marker": "<image>",
        "config": {"image_token_id": FIRST, "scale_factor": 4},
        "vision": SIGLIP,
        "classes": ("Idefics3Processor", "Idefics3ImageProcessorPil"),
        "pixels": {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}},
        "processor": {"image_seq_len": 9},
    },
    "qwen3_vl": QWEN_VL,
    "qwen3_vl_moe": QWEN_VL,
    "qwen3_5": QWEN,
    "qwen3_5_moe": QWEN,
    "gemma3": {
        "tokens": GEMMA_TOKENS,
        "marker": "<start_of_image>",
        "config": {"image_token_index": FIRST, "boi_token_index": FIRST + 1, "eoi_token_index": FIRST + 2}
        | {"mm_tokens_per_image": 36},
        "vision": SIGLIP | {"vision_use_head": False},
        "text": tiny.WINDOW | {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]},
        "classes": ("Gemma3Processor", "Gemma3ImageProcessorPil"),
        "pixels": {"size": {"height": 24, "width": 24}},
        "processor": {"image_seq_length": 36},
    },
    "gemma4": GEMMA4,
    "gemma4-both-ways": GEMMA4
    | {"vision": GEMMA4["vision"] | {"use_clipped_linears": False, "standardize": True}}
    | {"text": {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}},
    "mistral3": {
        "tokens": {"image": "[IMG]", "line": "[IMG_BREAK]", "end": "[IMG_END]"},
        "marker": "[IMG]",
        "config": {"image_token_index": FIRST},
        "vision": tiny.VISION | {"model_type": "pixtral", "head_dim": 8, "image_size": 64, "patch_size": 4},
        "classes": ("PixtralProcessor", "PixtralImageProcessorPil"),
        "pixels": {"size": {"longest_edge": 64}, "patch_size": {"height": 4, "width": 4}},
        "processor": {"patch_size": 4, "spatial_merge_size": 2},
    },
}
CONTENT = (
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
)


def write(folder, name):
    """Save a model, its tokenizer and its image settings. Returns transformers' processor."""
    family, kind = FAMILIES[name], name.partition("-")[0]
    text_type = "gemma3_text" if kind == "gemma3" else tiny.WRAPPERS[kind][0]
    text = {"model_type": text_type, **tiny.SIZES, **(tiny.FAMILIES | tiny.INNER).get(text_type, {})}
    text |= TEXT | family.get("text", {})
    sections = copy.deepcopy({"text_config": text, "vision_config": family["vision"]})
    tiny.write(folder, kind, **dict.fromkeys(tiny.SIZES, ...), **sections, **family["config"])

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(list(family["tokens"].values()), special_tokens=True)
    content = CONTENT.replace("MARKER", family["marker"])
    tokenizer.chat_template = tiny.CHAT_TEMPLATE.replace("{{ message.content }}", content)
    tokenizer.save_pretrained(folder)
    roles = {f"{role}_token": token for role, token in family["tokens"].items()}
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=roles)
    tokenizer.pad_token = tokenizer.eos_token

    processor_class = _pixtral_processor() if kind == "mistral3" else getattr(transformers, family["classes"][0])
    pixels = getattr(transformers, family["classes"][1])(**family["pixels"])
    pixels.save_pretrained(folder)

    class WithoutVideo(processor_class):  # whose processors need torchvision
        def check_argument_for_proper_class(self, name, argument): ...

    return WithoutVideo(image_processor=pixels, tokenizer=tokenizer, **family["processor"])


def _pixtral_processor():
    """Its module takes one function from the torchvision processor, which the Pillow one has too."""
    package = "transformers.models.pixtral"
    with pytest.MonkeyPatch.context() as patch:
        pillow = importlib.import_module(f"{package}.image_processing_pil_pixtral")
        patch.setitem(sys.modules, f"{package}.image_processing_pixtral", pillow)
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor


def picture(seed, width=56, height=40):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(image, format="PNG", **settings):
    file = io.BytesIO()
    image.save(file, format, **settings)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def messages(parts):
    """A chat request's one message, of texts and Pillow images."""

    def as_part(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image_url", "image_url": {"url": data_url(file_of(part))}}

    return [{"role": "user", "content": [as_part(part) for part in parts]}]


def inputs(processor, parts):
    """What transformers gives its model for `messages(parts)`."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}],
        chat_template=processor.chat_template,
        add_generation_prompt=True,
        tokenize=False,
    )
    images = [part for part in parts if not isinstance(part, str)]
    return dict(processor(text=[text], images=[images] if images else None, return_tensors="pt"))


@torch.no_grad()
def logprobs(model, inputs, answer):
    """[len(answer), vocabulary]: the distribution of each token of the answer."""
    more = torch.tensor([answer[:-1]], dtype=torch.long)
    tails = {
        "input_ids": more,
        "attention_mask": more * 0 + 1,
        "token_type_ids": more * 0,
        "mm_token_type_ids": more * 0,
    }
    longer = {key: torch.cat([value, tails[key]], 1) if key in tails else value for key, value in inputs.items()}
    return model(**longer, use_cache=False).logits[0, -len(answer) :].log_softmax(dim=-1)

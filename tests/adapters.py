"""Random LoRA adapters, written by PEFT, which is also the oracle for what they compute."""

import copy

import torch
from peft import LoraConfig, get_peft_model

EVERYWHERE = r".*\.(q|k|v|o|gate|up|down)_proj"


def write(folder, base, seed=0, **settings):
    """Saves an adapter for a transformers model, and returns a copy of the model with it."""
    config = LoraConfig(**{"r": 6, "lora_alpha": 4, "target_modules": EVERYWHERE, **settings})
    model = get_peft_model(copy.deepcopy(base), config).eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, matrix in model.named_parameters():
            if "lora_" in name:
                matrix.copy_(torch.randn(matrix.shape, generator=generator) * 0.7 * matrix.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    return model

"""Where a decoder lies in its checkpoint, and which modules beside it have no part in its text."""

import re
from dataclasses import replace
from itertools import count, takewhile

from paley.formats.loader import Weights
from paley.models.spec import Names

# As wrappers nest a decoder. A checkpoint saved from the bare decoder, as GPT-2's was, has no root.
ROOTS = (
    "model.language_model.",
    "language_model.model.",
    "model.text_model.",
    "model.language_model.model.",
    "language_model.backbone.",
    "language_model.",
    "llm.model.",
    "model.",
    "",
)
TOWER_WORDS = (  # in the name of a module that lies beside the decoder
    *("vis", "vit", "vte", "image", "img", "video", "vqmodel", "generation_", "audio", "sound", "speech", "perception"),
    *("encoder", "modal", "projector", "connector", "resampler", "aligner", "merger", "mlp1"),
)
TOWER = re.compile(rf"(model\.)?[^.]*({'|'.join(TOWER_WORDS)})")


def locate(names: Names, weights: Weights) -> Names:
    """`names` as this checkpoint has them."""
    root = next((root for root in (names.root, *ROOTS) if weights.has(root + names.embedding)), names.root)
    head = names.head
    if root.endswith((".model.", ".backbone.")) and not weights.has(head):  # a whole causal model is nested
        head = f"{root.rsplit('.', 2)[0]}.{head}"
    # transformers saves Kimi K2.5's layers under the name that it gives those of its vision tower.
    layers = "blocks" if weights.has(root + "blocks") and not weights.has(root + names.layers) else names.layers
    return replace(names, root=root, head=head, layers=layers)


def mtp_modules(names: Names, layers: int, weights: Weights) -> list[str]:
    """The stored multi-token prediction heads: a module named `mtp`, or layers past the last."""
    apart = [name for name in ("mtp", "model.mtp", "language_model.mtp", f"{names.root}mtp") if weights.has(name)]
    further = (f"{names.root}{names.layers}.{index}" for index in count(layers))
    return [*apart, *takewhile(lambda layer: weights.has(f"{layer}.eh_proj"), further)]


def ignore_towers(weights: Weights) -> None:
    for name in weights.unread():
        if TOWER.match(name):
            weights.ignore(name)

"""The names that a module had where a checkpoint was written.

transformers renames modules as it loads, and renames them back as it saves. The tensors of a checkpoint then have one
spelling, and its `targets` and `ignore`, which are saved as they were, another.
"""

import re

# In each group, all are names for the same module.
ROOTS = (
    ("model.language_model.", "language_model.model.", "model.text_model.", "model."),
    ("backbone.", "model."),
)
HEADS = ("lm_head", "language_model.lm_head", "embed_out")
MIXTURE = re.compile(r"\.(block_sparse_moe|feed_forward)\.")
EXPERT_PARTS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def by_root(module: str) -> list[str]:
    """The stored name first, then those under which a wrapper or the bare decoder has the module."""
    if module in HEADS:
        return list(dict.fromkeys((module, *HEADS)))
    for roots in ROOTS:
        if root := next((root for root in roots if module.startswith(root)), None):
            return list(dict.fromkeys((module, *(other + module.removeprefix(root) for other in roots))))
    return [module]


def all_spellings(module: str) -> list[str]:
    """Also with the usual names of experts. Only a module's tensors can tell whether its writer used those."""
    parent, _, part = MIXTURE.sub(".mlp.", module).rpartition(".")
    usual = f"{parent}.{EXPERT_PARTS.get(part, part)}" if MIXTURE.search(module) else module
    return list(dict.fromkeys((*by_root(module), *by_root(usual))))

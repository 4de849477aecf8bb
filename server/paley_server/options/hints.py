"""What a mistyped or foreign flag may have meant. No hint is better than a wrong one."""

from collections.abc import Collection
from difflib import SequenceMatcher

# Other servers' names, and settings that belong in a request. Spelling would lead to the wrong flag, or none.
FOREIGN = {
    "model_path m hf_repo model_id": "model",
    "ctx_size c n_ctx context_length max_seq_len max_total_tokens": "max_model_len",
    "tp tp_size num_shard": "tensor_parallel_size",
    "dp dp_size workers": "replicas",
    "parallel np max_running_requests max_batch_size": "max_num_seqs",
    "mem_fraction_static": "gpu_memory_utilization",
    "alias": "served_model_name",
    "t": "threads",
    "verbose v debug": "log_level",
    "max_tokens max_new_tokens temperature temp top_p top_k min_p repetition_penalty": "override_generation_config",
}


def meant(typed: str, names: Collection[str], switches: Collection[str]) -> list[str]:
    """Up to three of `names`, or their `no_` forms, likeliest first. All are spelled with underscores."""
    typed = typed.lower()
    if foreign := [name for spellings, name in FOREIGN.items() if typed in spellings.split() and name in names]:
        return foreign
    off, subject = _without_prefix(typed)
    scores = {}
    for name in names:
        name_off, its_subject = _without_prefix(name)
        if off == name_off or name in switches:
            likeness = _likeness(subject, its_subject)
            if likeness >= 0.85 or all(_has_word(its_subject, word) for word in subject.split("_")):
                # A hint must keep the sense: --disable-prefix-caching does not mean --enable-prefix-caching.
                scores[name if off == name_off else f"no_{name}"] = likeness
    ranked = sorted(scores, key=lambda name: (-scores[name], name))
    return ranked[: 1 if ranked and scores[ranked[0]] >= 0.85 else 3]


def _without_prefix(name: str) -> tuple[bool, str]:
    """Whether the name turns something off, and what."""
    first, _, rest = name.partition("_")
    if rest and first in ("no", "disable", "enable"):
        off, subject = _without_prefix(rest)
        return off != (first != "enable"), subject
    return False, name


def _has_word(name: str, word: str) -> bool:
    return len(word) > 1 and any(own.startswith(word) or _likeness(word, own) >= 0.75 for own in name.split("_"))


def _likeness(a: str, b: str) -> float:
    return SequenceMatcher(None, a, b).ratio()

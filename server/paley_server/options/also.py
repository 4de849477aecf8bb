"""`--also`: further models on one port, and which options are each model's own."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from paley.errors import PaleyError
from paley.option_types import declared, flag
from paley_server.options.config import HttpOptions, LogOptions, Setup

# These have one value for the whole server.
SERVERS_OWN = {
    *declared(HttpOptions),
    *declared(LogOptions),
    *("api_key", "allowed_origins", "root_path", "enable_tokenizer_info_endpoint", "gpu_memory_utilization"),
    *("also", "shutdown_timeout", "disable_log_stats", "replicas", "ray_address"),
}
# These describe the machine or a policy, so a further model has the first one's value unless it sets its own.
INHERITED = {
    *("download_dir", "device", "kernels", "threads", "dtype", "seed", "enforce_eager", "enable_prefix_caching"),
    *("max_logprobs", "strict_control_tokens", "enable_log_requests", "enable_force_include_usage"),
    *("enable_per_request_metrics", "max_num_queued_reqs", "stall_timeout", "allowed_media_domains"),
}


def further_models(given: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the own options of each: those of the flag, then those that only the config file has."""
    named = _named(given.get("also", ()))
    sections = {key.removeprefix("also."): options for key, options in given.items() if key.startswith("also.")}
    for name in named | sections:
        own = sections.get(name, {}) | named.get(name, {})
        if "model" not in own:
            raise PaleyError(f"{name} has no model: give it a `model` key in the config file, or --also {name}=MODEL.")
        if misplaced := sorted(SERVERS_OWN & {key.partition(".")[0] for key in own}):
            raise PaleyError(f"{flag(misplaced[0])} is for the whole server, so it cannot be set for {name} alone.")
        aliases = [alias for alias in own.get("served_model_name", ()) if alias != name]
        yield name, own | {"served_model_name": (name, *aliases)}


def inherited(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name in SERVERS_OWN | INHERITED}


def check_together(models: Sequence[Setup]) -> None:
    for name, times in Counter(name for setup in models for name in _names(setup)).items():
        if times > 1:
            raise PaleyError(f"Two models are named {name!r}.")
    for setup in models:
        # Each spreads an engine over devices or machines that the others' memory plan would not see.
        for name, used in (
            ("replicas", setup.service.replicas > 1),
            ("ray_address", setup.service.ray_address),
            ("tensor_parallel_size", setup.engine.tensor_parallel_size > 1),
        ):
            if used:
                raise PaleyError(f"{flag(name)} cannot be combined with --also: give that model a server of its own.")


def _names(setup: Setup) -> set[str]:
    return {*setup.api.served_model_name, *setup.engine.adapters}


def _named(words: Sequence[str]) -> dict[str, dict[str, str]]:
    named = {}
    for word in words:
        name, _, model = word.partition("=")
        if not name or not model or word.startswith("{"):
            raise PaleyError(f"--also must be NAME=MODEL, not {word!r}. A model's own options go in --config.")
        if name in named:
            raise PaleyError(f"Two models are named {name!r}.")
        named[name] = {"model": model}
    return named

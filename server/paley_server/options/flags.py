"""The options of `paley serve`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass, replace
from typing import Any, get_type_hints

from paley.errors import PaleyError
from paley.option_types import Option, declared, fill, flag
from paley_server.options import also
from paley_server.options.command import Command
from paley_server.options.config import Setup
from paley_server.options.vllm import HARMLESS, NEEDLESS, OVERRIDES, UNSUPPORTED

PARTS: dict[str, Any] = {name: part for name, part in get_type_hints(Setup).items() if is_dataclass(part)}
TITLES = {"engine": "Model and engine", "api": "API", "http": "HTTP", "service": "Service", "logs": "Logs"}
GROUPS = {TITLES[name]: declared(part) for name, part in PARTS.items()}
GROUPS["Model and engine"] |= OVERRIDES
GROUPS |= {"Accepted from vLLM, with a notice in the log": NEEDLESS, "Refused, unless left at the default": UNSUPPORTED}
NAMES = [name for group in GROUPS.values() for name in group]
SERVE = Command("serve", "Serve a model behind the OpenAI API.", ["model"], GROUPS, NAMES, sections=["also"])
MODELS_OWN = {
    name: option
    for name, option in (declared(PARTS["engine"]) | declared(PARTS["api"])).items()
    if name == "gpu_memory_utilization" or name not in {*also.SERVERS_OWN, "model"}
}
AS_FOR_SERVE = "For the model, as for serve"


def without_server(
    name: str, summary: str, positionals: Sequence[str], own: Mapping[str, Option], variables: Sequence[str] = ()
) -> Command:
    """A command that loads a model as `paley serve` does. `variables` are those of its `own` options."""
    more = ("config", "max_num_queued_reqs", "stall_timeout", "log_level", "log_format")
    shared = MODELS_OWN | {name: SERVE.options[name] for name in more}
    # A server's config file has keys that these commands lack.
    variables = [*variables, *(shared.keys() - {"config"})]
    return Command(name, summary, positionals, {"Flags": own, AS_FOR_SERVE: shared}, variables, SERVE.sections)


def read(arguments: Sequence[str], environment: Mapping[str, str]) -> tuple[Setup, list[str]]:
    """The set-up that was asked for, and notices for the log."""
    return setup_from(SERVE.read(arguments, environment))


def setup_from(given: Mapping[str, Any]) -> tuple[Setup, list[str]]:
    first = _one_model(dict(given))
    others = []
    notices = list(_notices(given))
    for name, own in also.further_models(given):
        try:
            others.append(replace(_one_model(also.inherited(given) | own), alone=False))
        except PaleyError as error:
            raise PaleyError(f"{name}: {error}") from error
        notices += (f"{name}: {notice}" for notice in _notices(own))
    if others:
        also.check_together([first, *others])
    return replace(first, alone=not others, others=tuple(others)), notices


def _one_model(given: dict[str, Any]) -> Setup:
    for name, option in UNSUPPORTED.items():
        if given.get(name, option.default) != option.default and (name, given[name]) not in HARMLESS:
            raise PaleyError(f"{flag(name)} is not supported. {option.help}.")
    if older := {name: given[name] for name in OVERRIDES if name in given}:
        given["hf_overrides"] = older | given.get("hf_overrides", {})
    given.setdefault("served_model_name", (given["model"],))
    return Setup(**{name: fill(part, given) for name, part in PARTS.items()})


def _notices(given: Mapping[str, Any]) -> Iterator[str]:
    for name, option in NEEDLESS.items():
        if name in given:
            yield f"{flag(name)} has no effect. {option.help}"
    if given.get("tensor_parallel_size") == 1:
        yield "--tensor-parallel-size 1 has no effect: one device is the default"
    if given.get("disable_log_stats"):
        yield "--disable-log-stats drops only the status line: /metrics stays on"
    if not given.get("quantization", "hqq").startswith("hqq"):
        yield f"--quantization {given['quantization']} is only checked: the format is read from the checkpoint"

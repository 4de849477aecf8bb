"""Reading the flags of `paley serve`. The command line wins over the environment, and that over `--config`.

argparse reads the command line because vLLM's syntax is argparse's: click cannot take several values after one flag.
"""

import argparse
import difflib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, NoReturn, get_type_hints

import yaml

from paley.errors import PaleyError
from paley_server.options.config import Setup
from paley_server.options.flag_table import FLAGS, GROUPS, NEEDLESS, UNSUPPORTED, Flag
from paley_server.options.flag_values import switch

PARTS: dict[str, Any] = get_type_hints(Setup)
DEFAULTS = {field.name: field.default for part in PARTS.values() for field in fields(part)}


class FlagError(PaleyError):
    pass


def read(arguments: Sequence[str], environment: Mapping[str, str]) -> tuple[Setup, list[str]]:
    """The set-up that was asked for, and notices for the log."""
    given = dict(_from_environment(environment)) | dict(_from_arguments(arguments))
    if "config" in given:
        given = dict(_from_file(Path(given["config"]))) | given
    if "model" not in given:
        raise FlagError("Name the model: paley serve MODEL [FLAGS], where MODEL is a Hub id or a folder.")
    for flag, harmless in UNSUPPORTED.items():
        if given.get(flag.field, harmless) != harmless:
            raise FlagError(f"--{flag.name} is not supported: {flag.help}.")
    given.setdefault("served_model_name", (given["model"],))
    parts = {
        name: part(**{field.name: given[field.name] for field in fields(part) if field.name in given})
        for name, part in PARTS.items()
    }
    return Setup(**parts), list(_notices(given))


def _notices(given: Mapping[str, Any]) -> Iterator[str]:
    for flag in NEEDLESS:
        if flag.field in given:
            yield f"--{flag.name} has no effect: {flag.help}"
    if given.get("tensor_parallel_size") == 1:
        yield "--tensor-parallel-size 1 has no effect: one device is the default"
    if given.get("disable_log_stats"):
        yield "--disable-log-stats drops only the status line: /metrics stays on"
    if not given.get("quantization", "hqq").startswith("hqq"):
        yield f"--quantization {given['quantization']} is only checked: the format is read from the checkpoint"


def _convert(flag: Flag, words: Sequence[str], source: str) -> tuple[str, Any]:
    try:
        values = [flag.parse(word) for word in words]
    except ValueError as expected:
        shown = "" if flag.name == "api-key" else f", not {' '.join(words)!r}"
        raise FlagError(f"{source} must be {expected}{shown}.") from None
    return flag.field, sum(values, ()) if flag.takes_several else values[-1]


def _nearest(name: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(name, known, n=1, cutoff=0)[0]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FlagError(message)


def _parser() -> _Parser:
    parser = _Parser(
        "paley serve",
        "paley serve MODEL [FLAGS]",
        "Serve a model behind the OpenAI API.",
        "Each flag can also be a variable, such as PALEY_MAX_MODEL_LEN, or a key in --config. "
        "A switch is turned off with --no-NAME or --NAME=false.",
        allow_abbrev=False,
    )
    parser.add_argument("positional", nargs="?", metavar="MODEL", help="a Hub id or a folder")
    for title, flags in GROUPS.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            default = DEFAULTS.get(flag.field)
            shown = " ".join(default) if isinstance(default, tuple) else default
            help = flag.help if shown in (None, MISSING, "", False) else f"{flag.help} (default: {shown})"
            names = [f"--{flag.name}", *filter(None, [flag.short])]
            if flag.parse is switch:
                group.add_argument(*names, action=argparse.BooleanOptionalAction, help=help)
            else:
                group.add_argument(
                    *names, action="extend", nargs="+" if flag.takes_several else 1, metavar="X", help=help
                )
    return parser


def _respell(argument: str) -> str:
    """`--a_b` as `--a-b`, and a switch's `=true` or `=false` as the bare switch or its `--no-` form."""
    if not argument.startswith("--"):
        return argument
    name, equals, value = argument[2:].partition("=")
    name = name.replace("_", "-")
    if equals and (flag := FLAGS.get(name)) and flag.parse is switch:
        return f"--{name}" if _convert(flag, [value], f"--{name}")[1] else f"--no-{name}"
    return f"--{name}{equals}{value}"


def _from_arguments(arguments: Sequence[str]) -> Iterator[tuple[str, Any]]:
    parsed, extra = _parser().parse_known_args([_respell(argument) for argument in arguments])
    if unknown := next((word.partition("=")[0] for word in extra if word.startswith("-")), None):
        negations = [f"no-{name}" for name, flag in FLAGS.items() if flag.parse is switch]
        nearest = _nearest(unknown.lstrip("-"), [*FLAGS, *negations])
        raise FlagError(f"Unknown flag {unknown}. The nearest is --{nearest}; `paley serve --help` lists them all.")
    if extra:
        raise FlagError(f"Unexpected argument {extra[0]!r}: MODEL is already {parsed.positional!r}.")
    if parsed.positional is not None:
        if parsed.model not in (None, [parsed.positional]):
            raise FlagError(f"Two models are named: {parsed.positional!r} and --model {parsed.model[-1]!r}.")
        parsed.model = [parsed.positional]
    for flag in FLAGS.values():
        if (value := getattr(parsed, flag.field)) is not None:
            yield (flag.field, value) if flag.parse is switch else _convert(flag, value, f"--{flag.name}")


def _from_environment(environment: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    variables = {"VLLM_API_KEY": FLAGS["api-key"]} | {f"PALEY_{flag.field.upper()}": flag for flag in FLAGS.values()}
    for variable, flag in variables.items():
        # Compose passes an unset variable on as an empty one.
        value = environment.get(variable, "").strip()
        # Kubernetes sets PALEY_PORT=tcp://... in every pod that can see a service named "paley".
        if value and not (flag.name == "port" and value.startswith("tcp://")):
            yield _convert(flag, [value], variable)


def _from_file(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        content = path.read_bytes()
        # Scalars are taken as written: typed YAML would read the revision 0123456 as an octal number.
        typed, written = yaml.safe_load(content) or {}, yaml.load(content, yaml.BaseLoader) or {}
    except OSError as error:
        raise FlagError(f"Cannot read --config {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise FlagError(f"--config {path} is not valid YAML: {error}") from None
    if not isinstance(typed, dict):
        raise FlagError(f"--config {path} must hold one `flag: value` a line.")
    for key, value in written.items():
        name = key.removeprefix("--").replace("_", "-")
        negated = name.startswith("no-") and name[3:] in FLAGS and FLAGS[name[3:]].parse is switch
        if (flag := FLAGS.get(name[3:] if negated else name)) is None or name == "config":
            raise FlagError(
                f"Unknown key {key!r} in {path}. The nearest is {_nearest(name, FLAGS.keys() - {'config'})}."
            )
        if typed[key] is None:
            continue
        word = value if isinstance(value, str) else json.dumps(value if flag.takes_several else typed[key], default=str)
        field, parsed = _convert(flag, [word], f"{key} in {path}")
        yield field, not parsed if negated else parsed

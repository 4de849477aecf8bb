"""Reading a command's options. The command line wins over the environment, and that over `--config`.

argparse reads the command line because vLLM's syntax is argparse's: click cannot take several values after one flag.
"""

import argparse
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import yaml

from paley.errors import PaleyError
from paley.option_types import Option, flag, switch
from paley_server.options.hints import meant


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise PaleyError(message)


@dataclass(frozen=True)
class Command:
    name: str
    summary: str
    positionals: Sequence[str]  # the options that need no flag before their value
    groups: Mapping[str, Mapping[str, Option]]  # under their titles in the help
    variables: Collection[str]  # the options that PALEY_<NAME> sets too
    # In a file these may map names to options of their own, which are given as "OPTION.NAME".
    sections: Collection[str] = ()

    @cached_property
    def options(self) -> dict[str, Option]:
        return {name: option for group in self.groups.values() for name, option in group.items()}

    @property
    def usage(self) -> str:
        words = (f"[{name} ...]" if self.options[name].takes_several else name for name in self.positionals)
        return f"paley {self.name} {' '.join(words).upper()} [FLAGS]"

    def read(self, arguments: Sequence[str], environment: Mapping[str, str]) -> dict[str, Any]:
        """The options that were given, by name."""
        given = dict(self._from_environment(environment)) | dict(self._from_arguments(arguments))
        if "config" in given:
            given = dict(self._from_file(Path(given.pop("config")))) | given
        for name, option in self.options.items():
            if option.default is MISSING and name not in given:
                need = f"Name the {name}: {self.usage}" if name in self.positionals else f"{flag(name)} is required"
                raise PaleyError(f"{need}. {_plain(option.description)}.")
        return given

    def _parser(self) -> Parser:
        closing = "A switch is turned off with --no-NAME or --NAME=false."
        parser = Parser(f"paley {self.name}", self.usage, self.summary, closing, allow_abbrev=False)
        parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
        for title, options in self.groups.items():
            group = parser.add_argument_group(title)
            for name, option in options.items():
                names = filter(None, [flag(name), option.short])
                help = _plain(option.description + (f" (default: {option.shown})" if option.shown else ""))
                help = help.replace("%", "%%") + (f" [PALEY_{name.upper()}]" if name in self.variables else "")
                if option.parse is switch:
                    group.add_argument(*names, action=argparse.BooleanOptionalAction, help=help)
                else:
                    nargs: Any = "+" if option.takes_several else 1
                    group.add_argument(*names, action="extend", nargs=nargs, metavar="X", help=help)
        return parser

    def _convert(self, name: str, words: Sequence[str], source: str) -> Any:
        option = self.options[name]
        try:
            values = [option.parse(word) for word in words]
        except ValueError as expected:
            shown = "" if name == "api_key" else f", not {' '.join(words)!r}"
            raise PaleyError(f"{source} must be {expected}{shown}.") from None
        return sum(values, ()) if option.takes_several else values[-1]

    @cached_property
    def _switches(self) -> list[str]:
        return [name for name, option in self.options.items() if option.parse is switch]

    def _respelled(self, arguments: Sequence[str]) -> Iterator[str]:
        """Also gathers vLLM's `--name.key value` into one `--name={"key": value}`."""
        dotted: dict[str, dict[str, Any]] = {}
        whole: set[str] = set()
        words = iter(arguments)
        for word in words:
            if match := re.fullmatch(r"(--?[a-zA-Z][\w-]*)\.([^=]+)(?:=(.*))?", word, re.DOTALL):
                if (value := next(words, None) if match[3] is None else match[3]) is None:
                    raise PaleyError(f"{word} needs a value.")
                _put(dotted.setdefault(self._respell(match[1]), {}), match[2], value)
            else:
                whole.add(self._respell(word).partition("=")[0])
                yield self._respell(word)
        for name, fields in dotted.items():
            if name in whole:
                raise PaleyError(f"Give {name} either whole or as {name}.KEY, not both.")
            yield f"{name}={json.dumps(fields)}"

    def _respell(self, argument: str) -> str:
        """`--a_b` as `--a-b`, and a switch's `=true` or `=false` as the bare switch or its `--no-` form."""
        if not argument.startswith("--"):
            return argument
        name, equals, value = argument[2:].partition("=")
        name = name.replace("-", "_")
        if equals and name in self._switches:
            return flag(name if self._convert(name, [value], flag(name)) else f"no_{name}")
        return f"{flag(name)}{equals}{value}"

    def _from_arguments(self, arguments: Sequence[str]) -> Iterator[tuple[str, Any]]:
        namespace, extra = self._parser().parse_known_intermixed_args(list(self._respelled(arguments)))
        parsed = vars(namespace)
        words = parsed.pop("words")
        if extra:
            unknown = extra[0].partition("=")[0]
            hint = self._hint(unknown, "--")
            raise PaleyError(f"Unknown flag {unknown}.{hint} `paley {self.name} --help` lists them all.")
        if self.options[last := self.positionals[-1]].takes_several and words[(count := len(self.positionals) - 1) :]:
            words, parsed[last] = words[:count], words[count:] + (parsed[last] or [])
        if len(words) > len(self.positionals):
            raise PaleyError(f"Unexpected argument {words[len(self.positionals)]!r}: the form is {self.usage}.")
        for name, word in zip(self.positionals, words, strict=False):
            if parsed[name] not in (None, [word]):
                raise PaleyError(f"Two {name}s are named: {word!r} and {flag(name)} {parsed[name][-1]!r}.")
            parsed[name] = [word]
        for name, value in parsed.items():
            if value is not None:
                yield name, value if name in self._switches else self._convert(name, value, flag(name))

    def _from_environment(self, environment: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
        variables = {"VLLM_API_KEY": "api_key"} if self.name == "serve" else {}
        for variable, name in (variables | {f"PALEY_{name.upper()}": name for name in self.variables}).items():
            # Compose passes an unset variable on as an empty one.
            value = environment.get(variable, "").strip()
            # Kubernetes sets PALEY_PORT=tcp://... in every pod that can see a service named "paley".
            if value and not (name == "port" and value.startswith("tcp://")):
                yield name, self._convert(name, [value], variable)

    def _from_file(self, path: Path) -> Iterator[tuple[str, Any]]:
        try:
            content = path.read_bytes()
            # Scalars are taken as written: typed YAML would read the revision 0123456 as an octal number.
            typed, written = yaml.safe_load(content) or {}, yaml.load(content, yaml.BaseLoader) or {}
        except OSError as error:
            raise PaleyError(f"Cannot read --config {path}: {error.strerror}.") from None
        except yaml.YAMLError as error:
            raise PaleyError(f"--config {path} is not valid YAML: {error}") from None
        return self._from_keys(typed, written, str(path))

    def _from_keys(self, typed: Any, written: Any, place: str) -> Iterator[tuple[str, Any]]:
        if not isinstance(typed, dict):
            raise PaleyError(f"--config {place} must hold one `flag: value` a line.")
        for key, value in written.items():
            name = key.removeprefix("--").replace("-", "_")
            if negated := name.startswith("no_") and name[3:] in self._switches:
                name = name[3:]
            if name not in self.options or name == "config":
                raise PaleyError(f"Unknown key {key!r} in {place}.{self._hint(key) if name != 'config' else ''}")
            if typed.get(key) is None:
                if name == "api_key":  # It is what a template leaves when its secret is missing.
                    raise PaleyError(f"{key} in {place} is empty. Give a key, or remove the line to serve without one.")
                continue
            if name in self.sections and isinstance(value, dict):
                yield from self._from_sections(name, typed[key], value, place)
                continue
            if not isinstance(value, str):
                value = json.dumps(value if self.options[name].takes_several else typed[key], default=str)
            parsed = self._convert(name, [value], f"{key} in {place}")
            yield name, not parsed if negated else parsed

    def _from_sections(self, name: str, typed: dict, written: dict, place: str) -> Iterator[tuple[str, Any]]:
        """A section that is one text names a model."""
        for title, section in written.items():
            if not title or title not in typed:
                raise PaleyError(f"The name {title!r} under {name} in {place} must be a text: put it in quotes.")
            values = typed[title]
            if isinstance(section, str):
                values, section = {"model": values}, {"model": section}
            yield f"{name}.{title}", dict(self._from_keys(values, section, f"{place}, under {title}"))

    def _hint(self, typed: str, dashes: str = "") -> str:
        names = meant(typed.lstrip("-").replace("-", "_"), self.options, self._switches)
        return f" The nearest is {' or '.join(dashes + name.replace('_', '-') for name in names)}." if names else ""


def _put(fields: dict[str, Any], path: str, value: str) -> None:
    """Sets a key, nested by dots, to JSON or else to the text itself."""
    *outer, last = path.split(".")
    for key in outer:
        if not isinstance(fields.get(key), dict):
            fields[key] = {}
        fields = fields[key]
    try:
        fields[last] = json.loads(value)
    except ValueError:
        fields[last] = value


def _plain(markdown: str) -> str:
    return re.sub(r"`|\[([^]]+)\]\([^)]+\)", r"\1", markdown)

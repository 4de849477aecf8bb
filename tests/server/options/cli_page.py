"""Writes the tables of docs/cli.md from the options' declarations: `make docs`."""

import re
from dataclasses import MISSING
from pathlib import Path

from paley.option_types import flag
from paley_server.cli import COMMANDS
from paley_server.options.flags import AS_FOR_SERVE
from paley_server.options.vllm import NEEDLESS, UNSUPPORTED

PAGE = Path(__file__).parents[3] / "docs/cli.md"


def tables(command):
    for title, options in command.groups.items():
        if title == "As for serve":
            yield f"As for `serve`, with their variables: {', '.join(f'`{flag(name)}`' for name in command.variables)}."
            continue
        if title == AS_FOR_SERVE:  # too many to repeat
            continue
        if title != "Flags":
            yield f"### {title}"
        rows = {}  # Flags that set nothing share a row where they share a reason.
        for name, option in options.items():
            spellings = [name.upper() if name in command.positionals else None, flag(name), option.short]
            default = "Required" if option.default is MISSING else option.shown
            if options is NEEDLESS or (options is UNSUPPORTED and option.default is False):
                default = ""
            rows.setdefault((default, option.description), []).extend(filter(None, spellings))
        lines = [f"| `{'`, `'.join(names)}` | {default} | {meaning} |" for (default, meaning), names in rows.items()]
        yield "\n".join(["| Flag | Default | Meaning |", "|---|---|---|", *lines])


def rewritten():
    page = PAGE.read_text()
    for command, _ in COMMANDS:
        opening, closing = f"<!-- make docs: {command.name} -->", "<!-- end -->"
        block = "\n\n".join([opening, *tables(command), closing])
        page, found = re.subn(f"{opening}.*?{closing}", lambda _, block=block: block, page, flags=re.DOTALL)
        assert found == 1, f"{PAGE} needs {opening}{closing}"
    return page


if __name__ == "__main__":
    PAGE.write_text(rewritten())

"""Writes the tables of docs/cli.md from the options' declarations: `make docs`."""

import re
from dataclasses import MISSING
from pathlib import Path

from paley.option_types import flag
from paley_server.cli import COMMANDS

PAGE = Path(__file__).parents[3] / "docs/cli.md"


def tables(command):
    for title, options in command.groups.items():
        if title == "As for serve":
            yield f"As for `serve`, with their variables: {', '.join(f'`{flag(name)}`' for name in command.variables)}."
            continue
        if title != "Flags":
            yield f"### {title}"
        rows = ["| Flag | Default | Meaning |", "|---|---|---|"]
        for name, option in options.items():
            spellings = [name.upper() if name in command.positionals else None, flag(name), option.short]
            default = "Required" if option.default is MISSING else option.shown
            rows.append(f"| `{'`, `'.join(filter(None, spellings))}` | {default} | {option.description} |")
        yield "\n".join(rows)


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

"""The tables and the chart of benchmarks/race.py."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.cpu_race import lead, ratio, span

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
WORKLOADS = ("decode", "prefill", "serve")
BLUES, GREYS = ("#1f6fb2", "#7db4e0"), ("#b0b0b0", "#808080", "#505050")

Heat = dict[str, dict[str, list[float]]]  # by workload and entrant, the tokens a second of each round


def sides(heat: Heat) -> tuple[list[str], list[str]]:
    """Paley's entrants, and the others."""
    ours = [name for name in heat["decode"] if name.startswith("Paley")]
    return ours, [name for name in heat["decode"] if name not in ours]


def pairs(heat: Heat, cell: Callable[[list[float], list[float]], str]) -> Iterator[tuple[str, str, list[str]]]:
    ours, peers = sides(heat)
    for name in ours:
        for peer in peers:
            cells = [cell(heat[work][name], heat[work][peer]) for work in WORKLOADS]
            yield f"`{name.removeprefix('Paley, ')}`", peer, cells


def table(head: list[str], rows: Iterable[list[str]]) -> str:
    head = [*head, *WORKLOADS]
    first, *others = ("| " + " | ".join(row) + " |\n" for row in (head, *rows))
    return first + "|---" * len(head) + "|\n" + "".join(others)


def spread(rates: list[float]) -> str:
    return f"{median(rates):.1f} {span(rates, 1)}"


def tables(sets: dict[str, Heat], peers: Heat, quality: dict[str, dict[str, float]]) -> dict[str, str]:
    by_set = ([f"`{name}`", ours, *cells] for name, heat in sets.items() for ours, _, cells in pairs(heat, lead))
    entrants = (
        [name, f"{its['bytes'] / 2**20:,.0f}", f"{its['kl']:.3f}", *(spread(peers[work][name]) for work in WORKLOADS)]
        for name, its in quality.items()
    )
    by_peer = ([ours, peer, *cells] for ours, peer, cells in pairs(peers, ratio))
    return {
        "sets": table(["Instructions", "Paley's model"], by_set),
        "entrants": table(["Program and model", "MiB", "KL"], entrants),
        "peers": table(["Paley's model", "Against"], by_peer),
    }


def chart(sets: dict[str, Heat], peers: Heat) -> Figure:
    """Bars are medians, and whiskers the range of the rounds."""
    figure = Figure(figsize=(10, 6), layout="constrained")
    rows = {"SmolLM2-360M, by instruction set": sets, "SmolLM2-1.7B": {"": peers}}
    for row, (title, heats) in zip(figure.subfigures(len(rows)), rows.items(), strict=True):
        ours, others = sides(next(iter(heats.values())))
        colours = dict(zip(ours, BLUES, strict=False)) | dict(zip(others[::-1], GREYS, strict=False))
        names = ours + others
        for axes, work in zip(row.subplots(1, len(WORKLOADS)), WORKLOADS, strict=True):
            width = 0.85 / len(names)
            for number, name in enumerate(names):
                rounds = [heat[work][name] for heat in heats.values()]
                places = [place + width * (number - (len(names) - 1) / 2) for place in range(len(heats))]
                whiskers = [median(each) - min(each) for each in rounds], [max(each) - median(each) for each in rounds]
                heights = list(map(median, rounds))
                bars = axes.bar(places, heights, width, yerr=whiskers, color=colours[name], label=name)
                axes.bar_label(bars, fmt="%.0f", fontsize=8)
            axes.set_xticks(range(len(heats)), list(heats))
            axes.set_title(work, fontsize=10)
            axes.margins(y=0.1)
            axes.spines[["top", "right"]].set_visible(False)
        row.suptitle(title)
        row.axes[0].set_ylabel("tokens a second")
        row.legend(*row.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure


def write(results: dict[str, dict], page: Path = PAGE) -> None:
    sets = {name: heat for name, heat in results.items() if name not in ("peers", "quality")}
    text = page.read_text(encoding="utf-8")
    for name, rows in tables(sets, results["peers"], results["quality"]).items():
        start, end = f"<!-- race: {name} -->\n", "<!-- end -->"
        text, count = re.subn(f"{start}.*?{end}", start + rows + end, text, flags=re.DOTALL)
        if count != 1:
            raise SystemExit(f"{page} must have one place for the table of {name}")
    page.write_text(text, encoding="utf-8")
    chart(sets, results["peers"]).savefig(page.with_suffix(".png"), dpi=110)

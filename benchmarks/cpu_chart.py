"""Draws docs/performance.png from the first table of docs/performance.md.

python -m benchmarks.cpu_chart
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
WORKLOADS = ("decode", "prefill", "serve")
CELL = r" ([\d,.]+) / ([\d,.]+): [^|]+\|"


def main() -> None:
    rows = re.findall(r"^\| (\S+) \| (\S+) \|" + CELL * len(WORKLOADS), PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for number, (axes, workload) in enumerate(zip(figure.subplots(1, len(WORKLOADS)), WORKLOADS, strict=True)):
        for side, (server, colour) in enumerate((("Paley", "#1f6fb2"), ("llama-server", "#b0b0b0"))):
            rates = [float(row[2 + 2 * number + side].replace(",", "")) for row in rows]
            places = [place + 0.4 * side - 0.2 for place in range(len(rows))]
            axes.bar_label(axes.bar(places, rates, 0.4, label=server, color=colour), fmt="%.0f")
        axes.set_xticks(range(len(rows)), [f"{row[0]}\n{row[1]}" for row in rows])
        axes.set_title(workload)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("tokens a second")
    figure.axes[0].legend(frameon=False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    main()

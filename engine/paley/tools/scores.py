"""The results of `paley eval`: as lines for one model, as a table for several, and as a plot."""

from collections.abc import Sequence
from pathlib import Path

from paley.tools.evaluate import Score

MIB = 2**20
COLUMNS = {  # a figure's heading, and its format
    "perplexity": ("Perplexity", "{:.3f}"),
    "kl_divergence": ("KL divergence", "{:.5f}"),
    "top1_agreement": ("Top-1 agreement", "{:.2%}"),
}


def as_text(scores: Sequence[Score]) -> list[str]:
    figures = scores[0].figures
    base = [f"Base perplexity: {figures['base_perplexity']:.3f}"] if "base_perplexity" in figures else []
    scored = f"Tokens scored: {figures['tokens']}, in {figures['windows']} windows of up to {figures['window']}"
    columns = {key: column for key, column in COLUMNS.items() if key in figures}
    if len(scores) == 1:
        first, *others = (
            f"{heading}: {form.format(figures[key])}" + " nats a token" * (key == "kl_divergence")
            for key, (heading, form) in columns.items()
        )
        return [first, *base, *others, scored]
    rows = [["Model", "MiB", *(heading for heading, _ in columns.values())]]
    for score in scores:
        cells = (form.format(score.figures[key]) for key, (_, form) in columns.items())
        rows.append([score.model, f"{score.nbytes / MIB:.1f}", *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in rows]
    return [*table, *base, scored]


def plot(scores: Sequence[Score], title: str, path: Path) -> None:
    """KL divergence against size. GGUF files are one series, and all else is another."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for is_gguf, label in ((True, "GGUF"), (False, "Safetensors")):
        series = [score for score in scores if ("gguf" in score.model.lower()) == is_gguf]
        points = sorted((score.nbytes / MIB, score.figures["kl_divergence"], score.model) for score in series)
        if points:
            axes.plot([x for x, _, _ in points], [y for _, y, _ in points], "o-", label=label)
        for x, y, model in points:
            name = Path(model).name.removesuffix(".gguf")
            axes.annotate(name, (x, y), (4, 5), textcoords="offset points", size=8, parse_math=False)
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="Stored weights, MiB", ylabel="KL divergence, nats a token")
    if all(score.figures["kl_divergence"] > 0 for score in scores):
        axes.set_yscale("log")
    axes.margins(0.12)
    axes.grid(alpha=0.3, which="both")
    axes.legend(loc="upper right")
    figure.savefig(path)

"""What a quantized checkpoint cost, for the terminal and for its model card."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from paley.tools.job import Job

NAMES = ("README.md", "QUANTIZATION.md")
SIGNATURE = "<!-- Written by paley quantize. -->"


@dataclass(frozen=True)
class Report:
    method: str
    nbytes: int
    weights: int
    divergence: float | None = None
    agreement: float = 0.0
    tokens: tuple[int, int] = (0, 0)  # that it calibrated on, and that it was measured on

    @property
    def lines(self) -> list[str]:
        size = f"Size: {self.nbytes / 2**20:.1f} MiB, or {8 * self.nbytes / self.weights:.2f} bits a weight"
        if self.divergence is None:
            return [size]
        return [
            size,
            f"KL divergence: {self.divergence:.5f} nats a token, on {self.tokens[1]:,} held-out tokens",
            f"Top-1 agreement: {self.agreement:.2%}",
        ]


def write_card(folder: Path, out: Path, model: str, job: Job, report: Report) -> None:
    """`folder` will become `out`, where a README of the user's own stays."""
    theirs = (out / NAMES[0]).exists() and not _is_card(out / NAMES[0])
    local = Path(model).expanduser().exists()
    name = Path(model).expanduser().resolve().name if local else model
    base = [] if local else [f"base_model: {json.dumps(name)}", "base_model_relation: quantized"]
    source = "the file that the command names" if job.calibration else "the base model's own samples"
    calibration = (
        f"It was calibrated on {report.tokens[0]:,} tokens of {source}." if report.tokens[0] else "No calibration."
    )
    servers = "It has online Hadamard transforms, which transformers skips without a word." if job.hadamard else ""
    lines = [
        *("---", *base, "tags: [paley]", "---", SIGNATURE, ""),
        *("# A quantized model", "", "    " + re.sub(r"\s", " ", f"paley quantize {name} OUT {job.flags}"), ""),
        *(f"That gave {report.method}. {calibration} {servers}".strip(), ""),
        *(f"- {line}" for line in report.lines),
        *("", "Serve it with `paley serve`. The base model's licence applies.", ""),
    ]
    (folder / NAMES[theirs]).write_text("\n".join(lines), encoding="utf-8")


def remove_card(out: Path) -> None:
    """That of a checkpoint which has been replaced."""
    for file in filter(_is_card, (out / name for name in NAMES)):
        file.unlink()


def _is_card(file: Path) -> bool:
    return file.is_file() and SIGNATURE.encode() in file.read_bytes()

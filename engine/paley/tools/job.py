"""What `paley quantize` is asked for."""

from dataclasses import dataclass
from pathlib import Path

from paley.errors import PaleyError


@dataclass(frozen=True)
class Job:
    """One of `scheme`, `bits` and `size` is given."""

    scheme: str | None = None
    bits: float | None = None  # for each weight, with all else that is stored
    size: int | None = None  # of the files of weights, in bytes
    hadamard: bool = False
    group_size: int | None = None
    calibration: Path | None = None

    def __post_init__(self) -> None:
        if sum(goal is not None for goal in (self.scheme, self.bits, self.size)) != 1:
            raise PaleyError("give one of --bits, --size and --scheme, such as --bits 4.5")
        if self.group_size and not self.scheme:
            raise PaleyError("--group-size goes only with --scheme")

    @property
    def flags(self) -> str:
        """As a command gives them."""
        goal = (
            f"--bits {self.bits:g}" if self.bits else f"--size {self.size}" if self.size else f"--scheme {self.scheme}"
        )
        rotation = " --hadamard" * self.hadamard if self.scheme else " --no-hadamard" * (not self.hadamard)
        group = f" --group-size {self.group_size}" if self.group_size else ""
        return goal + rotation + group + (f" --calibration {self.calibration.name}" if self.calibration else "")

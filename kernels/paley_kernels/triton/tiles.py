"""How work is cut into tiles on a given GPU: a shipped table for matmuls, and rules for the rest.

Every choice that compiles a kernel depends on the number of rows only through the next power of two, so a warm-up
over the powers of two compiles all that will ever run.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import CalledProcessError
from typing import NamedTuple

import triton

TABLE_PATH = Path(__file__).with_name("tiles.json")
OLDEST_CAPABILITY = 80
MOST_SPLIT_TILES = 4096  # how many tiles of one launch can be split, each with a counter of its own
MOST_KV_SPLITS = 32
MOST_PARTIAL_BYTES = 2**27  # of one launch of attention
INVARIANT_ROWS = 64  # a batch-invariant back end cuts every batch as it would one of this size
REGISTERS = 65_536  # of one processor


def power_of_two(number: int) -> int:
    """The least one that is no smaller."""
    return 1 << max(number - 1, 0).bit_length()


def most_registers(warps: int) -> int:
    """Of a thread, if its program has a processor to itself."""
    return min(REGISTERS // (32 * warps), 255)


class MatmulTile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    splits: int = 0  # of the inputs, among programs; 0 leaves it to the rule


class MatmulShape(NamedTuple):
    form: str  # the bits of a weight and of an activation, as in "w4a16", or "w4+a16" if it is not `plain`
    rows: int
    outputs: int
    inputs: int

    @property
    def bucket(self) -> int:
        return min(max(power_of_two(self.rows), 16), 2048)


class AttentionTile(NamedTuple):
    rows: int  # query heads of one key head, for one or more tokens
    keys: int
    warps: int
    stages: int


class RowTile(NamedTuple):
    rows: int
    columns: int
    warps: int


def read_table(path: Path = TABLE_PATH) -> dict[str, MatmulTile]:
    return {key: MatmulTile(*tile) for key, tile in json.loads(path.read_text(encoding="utf-8-sig")).items()}


@dataclass(frozen=True, eq=False)
class Target:
    capability: int  # 90 is sm_90
    processors: int
    shared_memory: int
    table: dict[str, MatmulTile] = field(default_factory=read_table)
    invariant: bool = False  # no choice that orders a sum may depend on the batch

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    def typical(self, rows: int) -> int:
        """The number of rows to choose tiles and splits for."""
        return INVARIANT_ROWS if self.invariant else rows

    def key(self, shape: MatmulShape, *, sized: bool) -> str:
        general = f"sm_{self.capability} {shape.form} {shape.bucket}"
        return f"{general} {shape.outputs}x{shape.inputs}" if sized else general

    def matmul(self, shape: MatmulShape) -> MatmulTile:
        tile = self.table.get(self.key(shape, sized=True)) or self.table.get(self.key(shape, sized=False))
        return tile or (self.matmul(shape._replace(rows=512)) if shape.rows > 512 else self._matmul_rule(shape))

    def _matmul_rule(self, shape: MatmulShape) -> MatmulTile:
        if shape.form.endswith("a32"):  # no tensor cores
            inputs = 32 if shape.form in ("w8a32", "w16a32", "w32a32") else 128
            return MatmulTile(min(shape.bucket, 32), 32, inputs, 4, 2)
        inputs = 64 if shape.form == "w16a16" else 128
        rows = min(shape.bucket, 64)
        if rows < 64 or (self.capability != 90 and shape.form.split("a")[0] not in ("w4", "w8", "w16")):
            return MatmulTile(rows, 64, inputs, 4, 3)  # other forms' numbers would overflow a small shared memory
        return MatmulTile(rows, 128, inputs, 8, 3)

    def most_registers(self, tile: MatmulTile | AttentionTile) -> int | None:
        """Given no limit, the assembler may spill to fit one more program, for which a large tile leaves no room."""
        large = isinstance(tile, AttentionTile) or tile.rows >= 128  # attention's are large in shared memory
        return most_registers(tile.warps) if large and self.capability < 90 else None

    def splits(self, tile: MatmulTile, tiles: int, steps: int) -> int:
        """Three programs for each processor, or two large ones, while each still has a loop worth pipelining."""
        return max(min((3 if tile.rows <= 64 else 2) * self.processors // tiles, steps // 4, 8), 1)

    def query_group(self, heads: int, head_size: int) -> int:
        """How many of a key head's query heads share a tile: no more than leave their sums in registers."""
        most = 16 if head_size > 256 else 64
        return max(group for group in range(1, most + 1) if heads % group == 0)

    def attention(self, group: int, head_size: int, itemsize: int, *, decode: bool) -> AttentionTile:
        head_bytes = power_of_two(head_size) * itemsize
        least_rows = max(power_of_two(group), 16)
        if itemsize == 4:  # no tensor cores
            return AttentionTile(least_rows, 16, 4 if head_bytes <= 512 else 8, 2)
        if head_bytes > 512:
            return AttentionTile(16 if decode else 32, 16, 8, 3)
        keys = 64 if head_bytes <= 256 else 32
        if decode:  # the page look-up takes half of the stages, so with fewer than five no keys are loaded ahead
            return AttentionTile(least_rows, keys, 4, 5)
        if self.capability not in (90, 100):  # elsewhere, a tile of keys passes through the registers
            keys //= 2
        rows = 128 if head_bytes <= 256 and self.capability == 90 else 64
        return AttentionTile(max(least_rows, rows), keys, 8 if rows == 128 or head_bytes > 256 else 4, 5)

    def kv_splits(self, busy: int, launched: int, partial_bytes: int) -> tuple[int, int]:
        """The splits that fill the GPU, and the most that a long context may have.

        Without splits, `launched` programs start and about `busy` have work. Each split stores `partial_bytes`.
        """
        if self.invariant or launched > MOST_SPLIT_TILES:
            return 1, 1
        limit = max(min(MOST_PARTIAL_BYTES // partial_bytes, MOST_KV_SPLITS), 1)
        filling = max(2 * self.processors // busy, 1)
        # A program that has no keys ends at once, but too many of those would still take time.
        return min(filling, limit), min(max(filling, 16 * self.processors // launched, 2), limit)

    def head_product(self, rows: int, inputs: int, outputs: int) -> MatmulTile:
        return MatmulTile(16 if self.typical(rows) <= 16 else 32, 64, 32, 4, 3)

    def convolution(self, taps: int, channels: int) -> RowTile:
        return RowTile(max(power_of_two(taps), 8), 128, 4)

    def scan(self, key_size: int, value_size: int) -> RowTile:
        """Its rows are a whole key."""
        return RowTile(power_of_two(key_size), min(power_of_two(value_size), 32), 4 if key_size <= 128 else 8)

    def rows(self, rows: int, width: int, together: int = 1) -> RowTile:
        """For a function of rows, in which runs of `together` columns must lie in one tile."""
        columns = min(max(power_of_two(together), 1024), power_of_two(width))
        return RowTile(max(1024 // columns, 1), columns, min(max(columns // 512, 4), 16))

    def rotation(self, order: int, butterfly: int) -> RowTile:
        """For `kron(dense, S)` with a dense factor of `order`."""
        return self.rows(1, max(butterfly, 1024), butterfly) if order == 1 else RowTile(16, max(butterfly, 64), 4)


class InterpreterTarget(Target):
    """The interpreter takes as long over a small tile as over a large one, so tiles are as large as the work."""

    def matmul(self, shape: MatmulShape) -> MatmulTile:
        rows, outputs, inputs = (min(max(power_of_two(size), 128), 512) for size in shape[1:])
        return MatmulTile(min(shape.bucket, rows), outputs, inputs, 4, 1, 1)

    def attention(self, group: int, head_size: int, itemsize: int, *, decode: bool) -> AttentionTile:
        return AttentionTile(max(power_of_two(group), 16 if decode else 512), 256, 4, 1)

    def head_product(self, rows: int, inputs: int, outputs: int) -> MatmulTile:
        rows, outputs, inputs = (max(power_of_two(size), 16) for size in (self.typical(rows), outputs, inputs))
        return MatmulTile(min(rows, 512), outputs, inputs, 4, 1)

    def convolution(self, taps: int, channels: int) -> RowTile:
        return RowTile(max(power_of_two(taps), 64), min(power_of_two(channels), 4096), 4)

    def scan(self, key_size: int, value_size: int) -> RowTile:
        return RowTile(power_of_two(key_size), power_of_two(value_size), 4)

    def rows(self, rows: int, width: int, together: int = 1) -> RowTile:
        columns = power_of_two(width)
        return RowTile(min(power_of_two(rows), max((1 << 18) // columns, 1)), columns, 4)

    def rotation(self, order: int, butterfly: int) -> RowTile:
        rows = min(power_of_two(order), 256)
        return RowTile(rows, max(butterfly, (1 << 16) // rows), 4)


def current_target() -> Target:
    if triton.knobs.runtime.interpret:
        return InterpreterTarget(90, 1, 0)
    try:
        driver = triton.runtime.driver.active  # compiles a C module at first use
        gpu = driver.get_current_target()
    except (RuntimeError, AssertionError, OSError, CalledProcessError) as error:
        raise NotImplementedError(
            f"Triton needs a C compiler, Python's headers and libcuda, and cannot start: {error}"
        ) from error
    if gpu.backend != "cuda" or gpu.arch < OLDEST_CAPABILITY:
        raise NotImplementedError(f"the Triton kernels need an NVIDIA GPU from Ampere on, not {gpu.backend} {gpu.arch}")
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return Target(gpu.arch, properties["multiprocessor_count"], properties["max_shared_mem"])

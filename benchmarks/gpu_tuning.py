"""Times matmul tiles on this GPU, and writes the fastest for each shape into the table that the kernels ship with."""

import json
from dataclasses import replace
from functools import partial

from triton.runtime.errors import OutOfResources

from benchmarks.gpu_timings import time_form
from paley_kernels.triton.tiles import MatmulShape, Target, read_table

FORMS = ("w4a16", "w16a16", "w8a16", "w8a8")
BUCKETS = (16, 32, 64, 128, 256, 512)
CLEARLY_FASTER = 0.98


def tune(bench):
    for form in FORMS[:1] if bench.tiny else FORMS:
        for rows in BUCKETS[:1] if bench.tiny else BUCKETS:
            for outputs, inputs in bench.matmul_shapes()[: 1 if bench.tiny else None]:
                shape = MatmulShape(form, rows, outputs, inputs)
                yield f"{form} {rows} {outputs}x{inputs}", partial(tune_shape, bench, shape)


def choices(shape):
    return {
        "splits": (1, 2, 4, 8, 16) if shape.rows <= 64 else (),
        "outputs": (64, 128, 256),
        "inputs": (128, 256) if shape.form == "w4a16" else (64, 128, 256),
        "rows": [rows for rows in (64, 128, 256) if rows <= shape.rows],
        "warps": (4, 8),
        "stages": (3, 4, 5),
    }


def tune_shape(bench, shape):
    """Varies one field at a time, starting from the tile in use."""
    own = bench.backend().context.target
    table = read_table(bench.table) if bench.table.exists() else {}
    target = Target(own.capability, own.processors, own.shared_memory, own.table | table)
    key = target.key(shape, sized=True)

    def microseconds(tile):
        try:
            return time_form(bench, bench.backend(target=replace(target, table={key: tile})), *shape)
        except OutOfResources:
            return float("inf")

    best = target.matmul(shape)
    before = least = microseconds(best)
    for field, values in choices(shape).items():
        for tile in [best._replace(**{field: value}) for value in values if value != getattr(best, field)]:
            if (taken := microseconds(tile)) < CLEARLY_FASTER * least:
                best, least = tile, taken
    lines = [f" {json.dumps(name)}: {json.dumps(tile)}" for name, tile in (table | {key: best}).items()]
    bench.table.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    return {"tile": best._asdict(), "microseconds": round(least, 2), "before": round(before, 2)}

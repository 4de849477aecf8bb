"""Times matmul tiles on this GPU, and writes the fastest for each shape into the table that the kernels ship with."""

import json
from dataclasses import replace
from functools import partial

from triton.runtime.errors import OutOfResources

from benchmarks import cases
from benchmarks.gpu_timings import projection_of, time_form
from paley_kernels.reference import ReferenceBackend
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
        "splits": (1, 2, 4, 8, 16) if shape.rows <= 64 else (1, 2, 4),
        "outputs": (64, 128, 256),
        "inputs": (128, 256) if shape.form == "w4a16" else (64, 128, 256),
        "rows": [rows for rows in (64, 128, 256) if rows <= shape.rows],
        "warps": (4, 8),
        "stages": (3, 4, 5),
    }


def checker(bench, shape):
    """Gives the worst row's error on a back end, against the reference."""
    own = bench.backend()
    part, x = projection_of(own, shape.form, shape.outputs, shape.inputs), cases.normal(own, shape.rows, shape.inputs)
    oracle = ReferenceBackend(own.device, own.dtype, exact=False)
    layer, expected = own.pack([part]), oracle.linear(x, oracle.pack([part])).float()
    return lambda ops: ((ops.linear(x, layer) - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def tune_shape(bench, shape):
    """Varies one field at a time, starting from the tile in use. A tile that gives wrong values is never kept."""
    own = bench.backend().context.target
    table = read_table(bench.table) if bench.table.exists() else {}
    target = Target(own.capability, own.processors, own.shared_memory, own.table | table)
    key = target.key(shape, sized=True)

    error_of, wrong = checker(bench, shape), []

    def microseconds(tile):
        ops = bench.backend(target=replace(target, table={key: tile}))
        try:
            if not error_of(ops) <= cases.LIMITS[ops.dtype]:
                wrong.append(tile)
                return float("inf")
            return time_form(bench, ops, *shape)
        except OutOfResources:
            return float("inf")

    best = target.matmul(shape)
    before = least = microseconds(best)
    for field, values in choices(shape).items():
        for tile in [best._replace(**{field: value}) for value in values if value != getattr(best, field)]:
            if (taken := microseconds(tile)) < CLEARLY_FASTER * least:
                best, least = tile, taken
    if least == float("inf"):
        return {"ok": False, "error": "no tile gives the right values", "wrong": wrong}
    lines = [f" {json.dumps(name)}: {json.dumps(tile)}" for name, tile in (table | {key: best}).items()]
    bench.table.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    return {"tile": best._asdict(), "microseconds": round(least, 2), "before": round(before, 2), "wrong": wrong}

"""Times matmul tiles on this GPU, and writes the fastest into the table that the kernels ship with."""

import json
from contextlib import suppress
from functools import partial
from itertools import product
from math import inf

import torch
from triton.runtime.errors import OutOfResources

from benchmarks import cases
from benchmarks.gpu_timings import projection_of, time_form
from benchmarks.gpu_workers import take_gpu
from paley_kernels.reference import ReferenceBackend
from paley_kernels.triton.tiles import MatmulShape, MatmulTile, Target, read_table

BUCKETS = (16, 32, 64, 128, 256, 512)
FORMS = {"w4a16": BUCKETS, "w16a16": (*BUCKETS, 1024, 2048), "w8a16": BUCKETS, "w8a8": (*BUCKETS, 1024, 2048)}
CLEARLY_FASTER = 0.97  # what a tile of its own must gain for a shape, since it is one more kernel to compile


def buckets(bench):
    return [("w4a16", 16)] if bench.tiny else [(form, rows) for form, its in FORMS.items() for rows in its]


def candidates(form, rows):
    step = 64 if form == "w16a16" else 128
    if rows <= 32:
        deep = [(rows, 32, 2 * step, 2, 4), (rows, 64, 2 * step, 4, 4)]
        return [(rows, 64, step, 4, 4), (rows, 64, step, 4, 6), (rows, 128, step, 4, 4), (rows, 128, step, 8, 4), *deep]
    if rows == 64:
        return [(64, 64, step, 4, 3), (64, 64, step, 4, 5), (64, 128, step, 4, 3), (64, 128, step, 8, 4)]
    tiles = [(64, 64, step, 4, 4), (128, 64, step, 4, 3), (128, 64, step, 4, 4), (128, 128, step, 8, 4)]
    tiles = [*tiles[3 * (rows > 512) :], (128, 128, step, 4, 3), (128, 128, step, 8, 3), (128, 256, step, 8, 4)]
    return tiles + [(256, 128, step, 8, 3)] * (rows > 128)


def shapes_of(bench, form, rows):
    return [MatmulShape(form, rows, *shape) for shape in bench.matmul_shapes()[: 1 if bench.tiny else None]]


def backend_with(bench, shape, tile):
    own = bench.backend().context.target
    table = own.table | {own.key(shape, sized=True): tile}
    return bench.backend(target=Target(own.capability, own.processors, own.shared_memory, table))


def tiles(bench):
    """Compiles every candidate, on all cores."""

    def compile_all(form, rows):
        for shape, tile in product(shapes_of(bench, form, rows), candidates(form, rows)):
            ops = backend_with(bench, shape, MatmulTile(*tile))
            with suppress(OutOfResources):
                ops.linear(normal(ops, shape), ops.pack([projection_of(ops, form, shape.outputs, shape.inputs)]))
        return {}

    for form, rows in buckets(bench):
        yield f"{form} {rows}", partial(compile_all, form, rows)


def tune(bench):
    for form, rows in buckets(bench):
        yield f"{form} {rows}", partial(tune_bucket, bench, form, rows)


def normal(ops, shape):
    return torch.randn(shape.rows, shape.inputs, dtype=ops.dtype, device=ops.device)


def checker(bench, shape):
    """Gives the worst row's error on a back end, against the reference."""
    own = bench.backend()
    part, x = projection_of(own, shape.form, shape.outputs, shape.inputs), normal(own, shape)
    oracle = ReferenceBackend(own.device, own.dtype, exact=False)
    layer, expected = own.pack([part]), oracle.linear(x, oracle.pack([part])).float()
    return lambda ops: ((ops.linear(x, layer) - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def tune_bucket(bench, form, rows):
    """The tile with the least sum over a layer's shapes serves all sizes. One that gives wrong values is never kept."""
    shapes, target, wrong = shapes_of(bench, form, rows), bench.backend().context.target, []
    general = [MatmulTile(*tile) for tile in candidates(form, rows)]
    checkers = {shape: checker(bench, shape) for shape in shapes}

    def microseconds(shape, tile):
        ops = backend_with(bench, shape, tile)
        with suppress(OutOfResources):
            if checkers[shape](ops) <= cases.LIMITS[ops.dtype]:
                return time_form(bench, ops, *shape)
            wrong.append(tile)
        return inf

    times = {shape: {tile: microseconds(shape, tile) for tile in general} for shape in shapes}
    best = min(general, key=lambda tile: sum(its[tile] for its in times.values()))
    if any(its[best] == inf for its in times.values()):
        return {"ok": False, "error": "no tile gives the right values", "wrong": wrong}
    found, taken = {target.key(shapes[0], sized=False): best}, []
    for shape, its in times.items():
        for tile in sorted(general, key=its.get)[:3]:
            splits = (1, 2, 3, 4, 6, 8) if rows <= 128 else (1, 2) if rows <= 512 else ()
            its |= {(split := tile._replace(splits=count)): microseconds(shape, split) for count in splits}
        own = min(its, key=its.get)
        if its[own] < CLEARLY_FASTER * its[best]:
            found[target.key(shape, sized=True)] = own
        taken.append(round(its[found.get(target.key(shape, sized=True), best)], 2))
    take_gpu()  # and with it the table
    write_table(bench.table, found, {target.key(shape, sized=True) for shape in shapes})
    return {"tiles": found, "microseconds": taken, "wrong": wrong}


def write_table(path, found, outdated):
    table = {key: tile for key, tile in (read_table(path) if path.exists() else {}).items() if key not in outdated}

    def order(key):
        architecture, form, rows, *size = key.split()
        return architecture, form, int(rows), size

    lines = [f" {json.dumps(key)}: {json.dumps((table | found)[key])}" for key in sorted(table | found, key=order)]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")

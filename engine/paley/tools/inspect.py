"""`paley inspect`: what a checkpoint holds, how it would run, and in how much memory."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch

from paley.checkpoint import Checkpoint
from paley.checkpoint.store import dtype_name
from paley.errors import LoadError
from paley.execution.layout import Costs
from paley.execution.memory import plan_capacity
from paley.formats.summary import attention_steps
from paley.hardware.device import choose_backend
from paley.hardware.host import free_memory
from paley.options import EngineOptions
from paley.text.sources import gguf_vocabulary, tokenizer_source
from paley.tools.survey import Layer, survey

INDEX = re.compile(r"(?<=\.)\d+(?=\.)")


def inspect(options: EngineOptions) -> dict[str, Any]:
    """The report, as JSON values. It has a `reason` if the model is not `servable`."""
    report: dict[str, Any] = {"model": options.model}
    try:
        checkpoint = Checkpoint.open(options)
        report.update(_contents(checkpoint, options))
        if report["weight_bytes"] > report["free_bytes"]:
            raise LoadError(
                f"its weights need {size(report['weight_bytes'])}, and {size(report['free_bytes'])} is free"
            )
        if vocabulary := gguf_vocabulary(tokenizer_source(checkpoint)):
            vocabulary.tokenizer()
    except LoadError as error:
        return report | {"servable": False, "reason": " ".join(str(error).split())}
    return report | {"servable": True}


def _contents(checkpoint: Checkpoint, options: EngineOptions) -> dict[str, Any]:
    ops = choose_backend(options, checkpoint.config)
    free = torch.cuda.mem_get_info(ops.device)[0] if ops.device.type == "cuda" else free_memory()
    model, layers = survey(checkpoint, ops, options)
    capacity = plan_capacity([model], ops, options)
    costs = Costs.of([model], ops, capacity.page_size, capacity.cache_dtype)
    return {
        "architecture": checkpoint.config["model_type"],
        "implementation": model.implementation,
        "device": ops.device.type,
        "layers": [_entry(layer) for layer in layers],
        "attention": list(attention_steps(model.cache_specs)),
        "stored_bytes": None
        if options.load_format == "dummy"
        else sum(file.stat().st_size for file in checkpoint.files),
        "weight_bytes": model.weight_bytes,
        "free_bytes": free,
        "kv_cache_dtype": dtype_name(capacity.cache_dtype),
        "kv_cache_bytes_per_token": (costs.page + costs.window_page) // capacity.page_size,
        "state_bytes": costs.state,
        "context_bytes": costs.nbytes(costs.for_one(model.max_length)),
        "max_model_len": model.max_length,
    }


def _entry(layer: Layer) -> dict[str, Any]:
    return {
        "name": layer.module.name,
        "shape": list(layer.module.shape),
        "format": layer.format,
        "kernel": layer.kernel,
        "bytes": layer.nbytes,
        "transforms": list(layer.steps),
        "expanded_because": layer.expanded_because,
        "shared_with": layer.shared_with and layer.shared_with.name,
    }


def as_text(report: dict[str, Any]) -> Iterator[str]:
    if layers := report.get("layers"):
        yield f"{report['model']}: {report['architecture']}, {report['implementation']} model on {report['device']}"
        yield ""
        yield from _table(layers)
        yield ""
        for layer in layers:
            if layer["shared_with"]:
                yield f"{layer['shared_with']} is the same matrix as {layer['name']}."
        for reason in dict.fromkeys(filter(None, (layer["expanded_because"] for layer in layers))):
            yield f"Layers marked * are expanded to floats, with no gain in memory or speed: {reason}."
        if report["attention"]:
            yield f"Attention: {', '.join(report['attention'])}."
        per_token, length = report["kv_cache_bytes_per_token"], report["max_model_len"]
        stored = "random" if report["stored_bytes"] is None else f"{size(report['stored_bytes'])} on disk"
        yield f"Weights: {stored}, {size(report['weight_bytes'])} in memory."
        yield f"KV cache: {size(per_token)} a token in {report['kv_cache_dtype']}."
        if report["state_bytes"]:
            yield f"Recurrent state: {size(report['state_bytes'])} a sequence."
        yield (
            f"Memory needed: {size(report['weight_bytes'] + report['context_bytes'])} for the weights and one context "
            f"of {length:,} tokens; {size(report['free_bytes'])} is free."
        )
    yield "Paley can serve this model." if report["servable"] else f"Paley cannot serve this model: {report['reason']}"


def size(nbytes: float) -> str:
    unit = next((power for power in (3, 2) if nbytes >= 1024**power), 1)
    return f"{nbytes / 1024**unit:.1f} {' KMG'[unit]}iB"


def _table(layers: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Layers that differ only in their indices share a row."""
    alike = defaultdict(list)
    for layer in layers:
        shape, kernel = "{} x {}".format(*layer["shape"]), layer["kernel"] + " *" * bool(layer["expanded_because"])
        alike[INDEX.sub("\0", layer["name"]), shape, layer["format"], kernel, ", ".join(layer["transforms"])].append(
            layer
        )
    rows = [("Layer", "Shape", "Format", "Kernel", "Bytes", "Transforms")]
    for (name, shape, stored, kernel, steps), members in alike.items():
        for indices in zip(*(INDEX.findall(member["name"]) for member in members), strict=True):
            name = name.replace("\0", _ranges(sorted(set(map(int, indices)))), 1)
        rows.append((name, shape, stored, kernel, size(sum(member["bytes"] for member in members)), steps or "none"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _ranges(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    text = ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return text if len(numbers) == 1 else f"{{{text}}}"

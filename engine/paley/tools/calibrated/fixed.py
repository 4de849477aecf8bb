"""A `--scheme` on a model that is read block by block, with its codes chosen by GPTQ if there is text."""

from typing import Any, cast

import torch
from torch import Tensor

from paley.checkpoint.store import Store
from paley.tools import schemes
from paley.tools.calibrated.balance import input_hessian
from paley.tools.calibrated.model import WatchedModel
from paley.tools.calibrated.site import Site
from paley.tools.job import Job


class FixedScheme:
    def __init__(self, model: WatchedModel, store: Store, job: Job) -> None:
        self._job = job
        self._peaks = {matrix.module: matrix.peak for matrix in model.matrices if matrix.module.worth_quantizing}
        self._scheme = schemes.plan(job, self._peaks)
        self._skipped = schemes.skipped(store, model.pairs)
        self.replaced = {f"{module.name}.weight" for module in self._peaks} | model.ops.stacks

    def solve(self, sites: list[Site]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for site in sites:
            if site.parts[0].module not in self._peaks:
                continue
            ones = torch.ones(site.width, device=site.device)
            hessian = input_hessian(site, ones, self._scheme.input_block) if site.tokens else None
            for part in site.parts:
                weight = cast(Tensor, part.weight)
                own = self._scheme.tensors(part.module, weight, hessian)
                if part.bias is not None:
                    own["bias"] = self._scheme.bias(part.bias.to("cpu", weight.dtype))
                tensors |= {f"{part.module.name}.{key}": tensor for key, tensor in own.items()}
        return tensors

    def config(self) -> dict[str, Any]:
        return {"quantization_config": self._scheme.config(self._skipped)}

    def describe(self) -> str:
        return schemes.describe(self._scheme, self._job, len(self._peaks))

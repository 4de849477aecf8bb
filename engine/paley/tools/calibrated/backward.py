"""Takes gradients through a model, from its last block to its first, with one block in memory at a time.

To second order, KL divergence is half the square of a layer's error times a gradient whose covariance at the logits is
their Fisher matrix. So one backward pass tells what any error of any matrix would cost.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from paley.errors import PaleyError
from paley.tools.calibrated.model import WatchedModel
from paley.tools.calibrated.site import Site
from paley.tools.calibrated.workspace import Workspace
from paley.tools.progress import Track
from paley_kernels.operands import State

TOGETHER = 4  # samples in a step
LOGIT_ROWS = 256


class Backward:
    def __init__(self, model: WatchedModel, samples: Sequence[list[int]], workspace: Workspace, track: Track) -> None:
        """Runs forwards, and leaves each block's inputs on disk."""
        self._model = model
        self._workspace = workspace
        self._track = track
        # The gradient of a scan needs its state at every token.
        self._together = 1 if any(isinstance(spec, State) for spec in model.ends.cache_specs) else TOGETHER
        self._samples = samples
        self._streams = model.start(samples, self._together)
        for index in track("Reading the samples", range(model.blocks)):
            workspace.put_inputs(index, [stream.hidden.bfloat16() for stream in self._streams])
            model.advance(self._streams, index)
            model.take_block()
            if not all(stream.hidden.isfinite().all() for stream in self._streams):
                raise PaleyError(f"the activations of block {index} are not finite")

    def stages(
        self, title: str, samples: int, is_done: Callable[[int], bool] = lambda stage: False
    ) -> Iterator[tuple[int, list[Site]]]:
        """Each block's number and sites, and then those of the two ends, once they have seen so many samples."""
        model = self._model
        streams = [
            replace(stream, layer_inputs=[each.detach().requires_grad_() for each in stream.layer_inputs])
            for stream in self._streams[: -(-samples // self._together)]
        ]
        gradients = [self._from_logits(stream.hidden, seed) for seed, stream in enumerate(streams)]
        for index in self._track(title, range(model.blocks)[::-1]):
            run, inputs = model.load(index), self._workspace.inputs(index)
            with torch.enable_grad(), model.ops.looking_away() if is_done(index) else nullcontext():
                for number, stream in enumerate(streams):
                    stream.hidden = inputs[number].to(model.ops.device, torch.float32).requires_grad_()
                    run(stream).backward(gradients[number])
                    gradients[number] = cast(Tensor, stream.hidden.grad)
            del run
            if is_done(index):
                model.take_block()
            else:
                yield index, model.take_block()
        with torch.enable_grad():
            again = model.start(self._samples[: len(streams) * self._together], self._together)
            for start, stream, gradient in zip(again, streams, gradients, strict=True):
                later = [cast(Tensor, each.grad) for each in stream.layer_inputs]
                torch.autograd.backward([start.hidden, *start.layer_inputs], [gradient, *later])
        yield model.blocks, model.end_sites()
        for site in model.end_sites():
            site.forget()

    def _from_logits(self, hidden: Tensor, seed: int) -> Tensor:
        """Random signs give the logits' gradient the covariance that drawn tokens would, with far less noise."""
        generator = torch.Generator().manual_seed(seed)
        signs = torch.randint(2, (LOGIT_ROWS, self._model.ends.vocab_size), generator=generator, dtype=torch.int8)
        signs = signs.mul_(2).sub_(1).to(hidden.device)
        gradients = []
        for piece in hidden.split(LOGIT_ROWS):
            with torch.enable_grad():
                logits = self._model.ends.logits(piece := piece.detach().requires_grad_())
            chances = logits.detach().softmax(dim=1)
            pushes = chances.sqrt().mul_(signs[: len(piece)])
            logits.backward(pushes.addcmul_(chances, pushes.sum(dim=1, keepdim=True), value=-1))
            gradients.append(cast(Tensor, piece.grad))
        return torch.cat(gradients)

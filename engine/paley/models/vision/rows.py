"""What images change in a step. It is kept in buffers that stay in place, and that do nothing to a row of text."""

from bisect import bisect_left
from collections import OrderedDict
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from paley.hardware.transfer import Buffer
from paley.messages import Image
from paley.scheduling.sequence import Chunk
from paley_kernels.operands import Step

if TYPE_CHECKING:
    from paley.models.decoder import Decoder
    from paley.models.vision.tower import Tower

# Where a config does not say: how many pairs of a head turn with an image token's time, row and column.
QWEN_SECTIONS = {"qwen3_vl": (24, 20, 20), "qwen3_5": (11, 11, 10)}


class ImageRows:
    def __init__(self, tower: "Tower", decoder: "Decoder") -> None:
        self.tower = tower
        self.embeddings: OrderedDict[bytes, Tensor] = OrderedDict()  # by digest, least recently used first
        self._decoder = decoder
        config = tower.format.config
        text = config["text_config"]
        self._padding = text.get("pad_token_id") or 0
        usual = QWEN_SECTIONS.get(config["model_type"].removesuffix("_moe"))
        rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
        self._sections = usual and rope.get("mrope_section", usual)

    def allocate(self, max_rows: int) -> None:
        """Before any step is recorded."""
        decoder = self._decoder
        dtype, device = decoder.ops.dtype, decoder.ops.device
        self._values = torch.zeros(self.tower.depths, max_rows, decoder.spec.width, dtype=dtype, device=device)
        self._is_text = torch.ones(max_rows, 1, dtype=dtype, device=device)
        self._rope_offsets = Buffer(max_rows, device) if self._sections else None
        self._lookahead = Buffer(max_rows, device) if self.tower.format.whole_rows else None
        self._used_rows = 0  # past these, the buffers are as text needs them
        if self._sections:
            decoder.ropes.resize(decoder.ropes.length, spare_rows=max_rows)

    def load(self, chunks: list[Chunk], starts: list[int], tokens: Tensor) -> None:
        """`starts` and `tokens` are the step's. The scheduler has seen to it that all the embeddings are here."""
        shown = [index for index, chunk in enumerate(chunks) if chunk.sequence.images]
        if not shown and not self._used_rows:
            return
        self._values[:, : self._used_rows] = 0
        self._is_text[: self._used_rows] = 1
        offsets = [0] * max(starts[-1], self._used_rows)
        lookahead = offsets.copy()
        self._used_rows = starts[-1] if shown else 0
        for index in shown:
            self._load_chunk(chunks[index], range(starts[index], starts[index + 1]), tokens, offsets, lookahead)
        if self._rope_offsets:
            self._rope_offsets.fill(offsets)
        if self._lookahead:
            self._lookahead.fill(lookahead)

    def step(self, step: Step) -> Step:
        rows = len(step.tokens)
        return replace(
            step,
            rope_offsets=self._rope_offsets.tensor[:rows] if self._rope_offsets else None,
            lookahead=self._lookahead.tensor[:rows] if self._lookahead else None,
        )

    def put(self, hidden: Tensor, depth: int) -> Tensor:
        """Before the layer numbered `depth`. At 0 the embeddings replace the tokens', and later they are added."""
        if depth >= self.tower.depths:
            return hidden
        rows = len(hidden)
        kept = 1.0 if depth else self._is_text[:rows]
        return self._decoder.ops.multiply(hidden, kept, residual=self._values[depth, :rows])

    def _load_chunk(self, chunk: Chunk, own: range, tokens: Tensor, offsets: list[int], lookahead: list[int]) -> None:
        """`own` are its rows of the step."""
        shift = own.start - chunk.start  # from a position to its row
        offset = 0  # from a position to the one that RoPE goes by
        for image in chunk.sequence.images:
            part = slice(bisect_left(image.positions, chunk.start), bisect_left(image.positions, chunk.end))
            if rows := [position + shift for position in image.positions[part]]:
                self._values[:, rows] = self.embeddings[image.digest][:, part]
                self._is_text[rows] = 0
                if self._decoder.layer_inputs:  # Gemma 4 gives an image's rows the padding token's
                    tokens[rows] = self._padding
                for row in rows if image.whole else ():
                    lookahead[row] = image.stop - 1 + shift - row
                if image.grid:
                    self._write_angles(image, part, image.start + offset, rows)
                    offsets[rows[0] : rows[-1] + 1] = [self._decoder.ropes.length + shift] * len(rows)
            if image.grid:  # it takes up only as many positions as its longer side
                offset += max(image.grid) - len(image.positions)
                after = own[max(image.stop - chunk.start, 0) :]
                offsets[after.start : after.stop] = [offset] * len(after)

    def _write_angles(self, image: Image, part: slice, origin: int, rows: list[int]) -> None:
        """Into the spare rows of the rotary tables. Pairs take time, row and column in turn, up to their share."""
        assert image.grid and self._sections
        ropes, width = self._decoder.ropes, image.grid[1]
        index = torch.arange(part.start, part.stop, device=ropes.device)
        places = origin + torch.stack([torch.zeros_like(index), index // width, index % width], dim=1)
        for rope in ropes:
            axes = [pair % 3 if pair < 3 * self._sections[pair % 3] else 0 for pair in range(rope.width // 2)]
            for table in (rope.cos, rope.sin):
                table[ropes.length :][rows] = table.gather(0, places[:, axes * 2])

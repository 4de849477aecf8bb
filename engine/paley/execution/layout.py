"""How a budget of bytes is shared between a model's pages, its window pages and its recurrent states."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from paley.models.interface import Model
from paley.scheduling.windows import pages_held
from paley_kernels.arithmetic import ceil_div
from paley_kernels.backend import Backend
from paley_kernels.operands import Attention, Cache, State

# A lone sequence has a working state, the snapshot that it resumed from, and two at the end of its prompt.
FEWEST_STATES = 4
USUAL_STATES = 3  # a running sequence's, with its snapshots
USUAL_LENGTH = 2048  # tokens
FEWEST_WINDOW_ROWS = 256  # with no more window pages than that needs, a prompt is read in chunks of this size
# Windows and states bound how many sequences run, so a context that nobody asked for leaves them this much.
CONCURRENCY_SHARE = 0.25


@dataclass(frozen=True)
class Pools:
    pages: int
    window_pages: int = 0  # with none, layers with a window keep all their pages like the rest
    states: int = 0


@dataclass(frozen=True)
class Costs:
    """The bytes of one of each, over all layers."""

    page_size: int
    page: int
    window_page: int
    state: int
    window: int  # the widest, in tokens
    window_rows: int = FEWEST_WINDOW_ROWS

    @classmethod
    def of(cls, models: Sequence[Model], ops: Backend, page_size: int, dtype: torch.dtype) -> Self:
        """The served model, then any that drafts for it and shares its page numbers."""
        served = models[0]
        layers = [spec for model in models for spec in model.cache_specs if isinstance(spec, Attention)]
        windowed = [spec for spec in served.cache_specs if isinstance(spec, Attention) and spec.window]
        states = [spec for spec in served.cache_specs if isinstance(spec, State)]
        every_page, window_page = (
            served.cache_copies * sum(ops.page_bytes(layer, page_size, dtype) for layer in chosen)
            for chosen in (layers, windowed)
        )
        return cls(
            page_size=page_size,
            page=every_page - window_page + served.state_bytes * page_size,
            window_page=window_page,
            state=served.cache_copies * sum(math.prod(state.shape) for state in states) * torch.float32.itemsize,
            window=max((layer.window or 0 for layer in windowed), default=0),
            window_rows=max(FEWEST_WINDOW_ROWS, served.whole_rows),
        )

    @property
    def pages_per_state(self) -> int:
        """How many pages weigh as much as a state."""
        return ceil_div(self.state, self.page + self.window_page or self.state or 1)

    def nbytes(self, pools: Pools) -> int:
        windows = (pools.window_pages or pools.pages) * self.window_page
        return pools.pages * self.page + windows + pools.states * self.state

    def for_one(self, length: int) -> Pools:
        """The least in which a sequence of this length can run."""
        pages = ceil_div(length, self.page_size)
        window_pages = pages_held(self.window, self.window_rows, self.page_size)
        return Pools(
            pages, window_pages if self.window and window_pages < pages else 0, FEWEST_STATES * bool(self.state)
        )

    def share_out(self, budget: int, length: int, slots: int, *, length_is_fixed: bool) -> Pools:
        """Room for one full context if that fits, and the rest as sequences of a usual length would use it."""
        least = self.for_one(length)
        if least.window_pages and self.nbytes(Pools(least.window_pages, 0, least.states)) > budget:
            least = Pools(least.pages, 0, least.states)  # the context will be too short to leave its window
        window_bytes = least.window_pages * self.window_page
        state_bytes = least.states * self.state
        page = self.page if least.window_pages else self.page + self.window_page

        usual_pages = ceil_div(min(length, max(USUAL_LENGTH, self.window)), self.page_size)
        usual_windows = min(usual_pages, least.window_pages) * self.window_page
        usual_bounded = usual_windows + USUAL_STATES * self.state
        extra = (budget - self.nbytes(least)) * usual_bounded // (usual_bounded + usual_pages * page or 1)
        if not length_is_fixed and usual_bounded:
            extra = max(extra, int(budget * CONCURRENCY_SHARE) - window_bytes - state_bytes)
        more_sequences = max(extra, 0) / (usual_bounded or 1)

        # No more than requests, or their prefixes, would use.
        most_sequences = max(slots, 256)
        most_pages = most_sequences * least.pages
        window_pages = least.window_pages + int(more_sequences * min(usual_pages, least.window_pages))
        window_pages = min(window_pages, most_pages)
        states = min(least.states + int(more_sequences * USUAL_STATES), most_sequences * least.states)
        left = budget - window_pages * self.window_page - states * self.state
        # Pages that no layer uses are only numbers, which name prefixes.
        pages = left // page if page else max(window_pages, slots * least.pages) * (left >= 0)
        return Pools(min(pages, most_pages), window_pages, states)

    def around(self, pages: int, length: int) -> Pools:
        """For a number of pages that the user chose. The states get as many bytes as the pages."""
        least = self.for_one(min(length, pages * self.page_size))
        states = max(least.states, pages // self.pages_per_state) if self.state else 0
        return Pools(pages, pages if least.window_pages else 0, states)


def allocate_caches(
    model: Model, ops: Backend, pools: Pools, page_size: int, dtype: torch.dtype
) -> list[Cache | Tensor]:
    def allocate(spec: Attention | State) -> Cache | Tensor:
        if isinstance(spec, State):
            return ops.allocate_states(spec, max(pools.states, 1))
        return ops.allocate_cache(spec, (spec.window and pools.window_pages) or pools.pages, page_size, dtype)

    return [allocate(spec) for spec in model.cache_specs]

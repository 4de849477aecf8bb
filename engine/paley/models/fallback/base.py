"""What the fallback's two ways of keeping a cache have in common."""

from torch import Tensor

from paley.models.fallback.network import Network
from paley.models.interface import Model


class Unfit(Exception):
    """The model cannot run in the way that was tried. The message says why."""


class LibraryModel(Model):
    implementation = "transformers"
    recordable = False

    def __init__(self, network: Network, max_length: int) -> None:
        self.network, self.max_length = network, max_length
        self.vocab_size = self.sampled_vocab_size = network.vocab_size
        self.cache_specs = []

    def logits(self, hidden: Tensor) -> Tensor:
        return self.network.logits(hidden)

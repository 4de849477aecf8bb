"""Which replica gets a prompt: the one that was given its prefix before, unless that one is much busier."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence

WORTH_FOLLOWING = 0.25  # the share of a prompt that must be known; a chat template's opening alone is not
BUSIER_FACTOR, BUSIER_MARGIN = 1.25, 4


class Routes:
    def __init__(self) -> None:
        self.load: Counter[str] = Counter()  # open requests, kept up by the caller
        self._owners: OrderedDict[int, str] = OrderedDict()  # a page's chained hash -> a replica, oldest use first
        self._owned: Counter[str] = Counter()

    def choose(
        self, prompt: Sequence[int], salt: str | None, replicas: Collection[str], page_size: int, pages: int
    ) -> str:
        """`pages` is what the replicas can hold in all, and so how much is worth remembering."""
        keys, key = [], hash(salt)
        for end in range(page_size, len(prompt) + 1, page_size):
            keys.append(key := hash((key, *prompt[end - page_size : end])))
        known = next((at for at, key in enumerate(keys) if self._owners.get(key) not in replicas), len(keys))

        choice = min(replicas, key=lambda replica: (self.load[replica], self._owned[replica]))
        if known and known >= WORTH_FOLLOWING * len(keys):
            owner = self._owners[keys[known - 1]]
            if self.load[owner] <= BUSIER_FACTOR * self.load[choice] + BUSIER_MARGIN:
                choice = owner

        # Known pages keep their owner: one spill must not spread a prefix over every cache for good.
        for key in keys[known:]:
            self._forget(key)
            self._owners[key] = choice
            self._owned[choice] += 1
        for key in reversed(keys):  # tail first, as the engines evict
            self._owners.move_to_end(key)
        while len(self._owners) > pages:
            self._forget(next(iter(self._owners)))
        return choice

    def _forget(self, key: int) -> None:
        if (owner := self._owners.pop(key, None)) is not None:
            self._owned[owner] -= 1

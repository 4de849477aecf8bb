"""Whether a draft model's guesses pay: how often they are right, and what they cost by the clock."""

from collections import deque
from statistics import median

LEVELS = 8  # of a draft's confidence in its guess
MEMORY = 64  # guesses of a kind that its odds go by

ALLOWANCE = 0.02  # the share of its time that an engine may lose, to learn whether guesses have begun to pay
MOST_SAVED = 0.5  # seconds that earlier gains may pay for, and that an engine starts with
WORST_STEP = 10  # in plain steps. A step that seems to lose more was held up by something else
PLAIN_EVERY = 48  # steps with guesses, after which one goes without, to be compared with them
SAMPLES = 7
USUAL_ROW = 0.1  # until it is measured


class Odds:
    """The chance that a guess is right, learnt for each kind: by the draft's confidence, greedy or drawn."""

    def __init__(self) -> None:
        self._chances = [(level + 1) / (LEVELS + 1) for level in range(LEVELS)] * 2
        self._seen = [4] * len(self._chances)  # the weight of that first opinion
        self.usual = 0.5

    @staticmethod
    def kind(probability: float, *, greedy: bool) -> int:
        return min(int(probability * LEVELS), LEVELS - 1) + LEVELS * greedy

    def of(self, kind: int) -> float:
        return self._chances[kind]

    def learn(self, kind: int, right: bool) -> None:
        self._seen[kind] = min(self._seen[kind] + 1, MEMORY)
        self._chances[kind] += (right - self._chances[kind]) / self._seen[kind]
        self.usual += (right - self.usual) / MEMORY


class Ledger:
    """The seconds that guesses have saved, less those that they have cost. Drafting stops while it is in debt.

    Costs are kept as shares of a plain step, each from times taken back to back, since a host's speed swings.
    """

    def __init__(self) -> None:
        self.row = USUAL_ROW  # one more row in the served model's step
        self.draft = USUAL_ROW  # a step of the draft model
        self._balance = MOST_SAVED
        self._rows: deque[float] = deque([USUAL_ROW], maxlen=SAMPLES)
        self._drafts: deque[float] = deque(maxlen=SAMPLES)
        self._plain = (0, 0.0)  # the rows and seconds of the last step, if it had no guesses
        self._since_plain = 0

    @property
    def allows(self) -> bool:
        unsure = len(self._rows) < SAMPLES
        return self._balance > 0 and self._since_plain < (1 if unsure else PLAIN_EVERY)

    def enter(
        self, rows: int, seconds: float, *, forced: int, guesses: int, steps_saved: float, drafting: list[float]
    ) -> None:
        """A step of the served model, with the time of each that the draft took before it. `rows` are not guesses."""
        extra = forced + guesses
        if extra and self._plain[0] == rows:
            self._rows.append((seconds / self._plain[1] - 1) / extra)
            self.row = max(median(self._rows), 0)
        self._plain = (0 if extra else rows, seconds)
        self._since_plain = self._since_plain + 1 if extra else 0
        plain = seconds / (1 + self.row * extra)
        if guesses:
            self._drafts.append(drafting[-1] / plain)
            self.draft = median(self._drafts)
        gain = steps_saved + ALLOWANCE - self.row * guesses - sum(drafting) / plain
        self._balance = min(self._balance + plain * max(gain, -WORST_STEP), MOST_SAVED)

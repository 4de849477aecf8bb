"""Prompts with images under random traffic, while a slow tower gets to them."""

import pytest

from paley.messages import Image
from paley.scheduling.pages import PagePool
from paley.scheduling.sequence import Sequence
from paley.scheduling.windows import pages_held
from tests.engine.scheduling.test_scheduler import PAGE, Simulation

ROWS = 6  # of an image; no budget is smaller


class WithImages(Simulation):
    def __init__(self, seed, windows, states):
        super().__init__(seed, windows, states)
        if windows:
            pages = pages_held(self.window, ROWS, PAGE) + self.random.randrange(8)
            self.cache.windows.pool = PagePool(pages, PAGE)
        self.scheduler.embedded = self.embedded = set()
        self.whole = self.random.random() < 0.7
        self.image_rows = 0

    def arrive(self):
        super().arrive()
        sequence = self.live[len(self.prompts) - 1]
        starts = range(self.random.randrange(4), len(sequence.tokens) - ROWS, ROWS + 2)
        sequence.images = tuple(image(self.random.choice([b"a", b"b"]), start, self.whole) for start in starts)

    def launch(self):
        if self.random.random() < 0.3:
            self.embedded.add(self.random.choice([b"a", b"b"]))
        elif self.random.random() < 0.1:
            self.embedded.clear()
        launched = super().launch()
        for chunk, _ in launched:
            for each in chunk.sequence.images:
                if chunk.start < each.stop and each.start < chunk.end:
                    assert each.digest in self.embedded
                    assert chunk.end >= each.stop or not each.whole
                    self.image_rows += 1
        return launched


def image(digest, start, whole=False):
    return Image(b"", digest, range(start, start + ROWS), whole=whole)


@pytest.mark.parametrize(("windows", "states"), [(False, False), (True, False), (False, True)])
def test_no_step_cuts_a_whole_image_or_outruns_the_tower_and_all_finish(windows, states):
    for seed in range(60):
        run = WithImages(seed, windows, states)
        for step in range(2000):
            if step < 60 and run.random.random() < 0.4:
                run.arrive()
            run.step()
            if step >= 60 and not run.live:
                break
        assert not run.live and run.image_rows, seed


def test_pages_part_where_images_differ():
    def names(*images):
        sequence = Sequence(0, [7] * 24, 30, (0, 0), images=images)
        return [sequence.hash_at(border, PAGE) for border in range(1, 7)]

    first = names(image(b"a", 7), image(b"b", 14))
    for images, shared in [((), 1), ((image(b"b", 7), image(b"a", 14)), 1), ((image(b"a", 7), image(b"c", 14)), 3)]:
        assert [a == b for a, b in zip(first, names(*images), strict=True)] == [True] * shared + [False] * (6 - shared)

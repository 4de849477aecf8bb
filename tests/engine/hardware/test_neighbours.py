import random

import pytest

from paley.errors import LoadError
from paley.hardware.neighbours import Need, cache_share


def need(one_context, *, fixed=False, asked=None, usual=400, most=900, unseen=0, device="cpu"):
    return Need(device, one_context, fixed, asked, min(max(usual, one_context), most), most, unseen)


def shares(*needs):
    return [cache_share(own, needs[:index] + needs[index + 1 :]) for index, own in enumerate(needs)]


@pytest.mark.parametrize(
    ("needs", "expected"),
    [
        ([need(100)], [400]),
        ([need(100), need(20)], [240, 160]),
        ([need(500), need(300)], [500, 300]),
        ([need(5000), need(100), need(700)], [400, 100, 400]),
        ([need(5000), need(700, fixed=True)], [200, 700]),
        ([need(5000), need(100, asked=600)], [300, 600]),
        ([need(5000, unseen=50), need(5000, unseen=50)], [425, 425]),
        ([need(100), need(100, device="cuda", usual=900)], [400, 900]),
        ([need(100, most=-5), need(100, most=-5)], [0, 0]),
    ],
)
def test_the_division(needs, expected):
    assert shares(*needs) == expected


def test_sizes_that_fit_only_apart_are_refused():
    with pytest.raises(LoadError, match="1,200 bytes in all, and 900 are left"):
        shares(need(1, asked=600), need(1, asked=600))


def test_the_shares_never_exceed_what_any_engine_found_free():
    rng = random.Random(0)
    for _ in range(500):
        needs = [
            need(
                rng.randrange(1, 900),
                fixed=rng.random() < 0.3,
                asked=rng.choice([None, None, 100]),
                most=rng.randrange(700, 1000),
                unseen=rng.randrange(50),
            )
            for _ in range(rng.randrange(2, 5))
        ]
        unseen = sum(each.unseen for each in needs)
        assert all(sum(shares(*needs)) + unseen - each.unseen <= each.most for each in needs)

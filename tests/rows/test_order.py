import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from lm_dataloader.order import Interleaving, integer_weights, permutation, permute


def assert_uniform(counts):
    """Pearson's statistic is within five standard deviations of its mean."""
    counts = np.asarray(counts, float).ravel()
    freedom = len(counts) - 1
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < freedom + 5 * math.sqrt(2 * freedom) + 5


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1024, 1025, 1089, 1090, 4099, 100_003])
def test_each_pass_is_a_permutation(size):
    passes = permute(np.arange(3 * size), size, seed=5).reshape(3, size)
    assert (np.sort(passes) == np.arange(size)).all()
    assert size < 7 or len({tuple(order) for order in passes.tolist()}) == 3


@pytest.mark.parametrize("size", [10, 1025, 10**6 + 3, 2**45 + 1])
def test_one_position_at_a_time_gives_the_same(size):
    positions = np.arange(300) * 987_654_321_987
    assert permute(positions, size, -3).tolist() == [permute(p[None], size, -3)[0] for p in positions]


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_order_of_a_small_size_is_as_likely(size):
    by_pass = permute(np.arange(6000 * size), size, seed=0).reshape(-1, size).tolist()
    by_seed = [permute(np.arange(size), size, seed).tolist() for seed in range(2400)]
    for orders in (by_pass, by_seed):
        counts = Counter(map(tuple, orders))
        assert len(counts) == math.factorial(size)
        assert_uniform(list(counts.values()))


@pytest.mark.parametrize("size", [50, 1025, 1500, 40_000])
def test_neighbours_land_independently(size):
    starts = np.arange(40_000) * size
    first = permute(starts, size, 1)
    assert_uniform(np.bincount(first * 25 // size))
    for distance in (1, 2, math.isqrt(size), math.isqrt(size) + 1):
        gaps = (permute(starts + distance, size, 1) - first) % size
        assert_uniform(np.bincount(gaps, minlength=size)[1:])


def test_one_pass_has_no_pattern():
    size = 250_000
    order = permute(np.arange(size), size, 0)
    assert_uniform(np.bincount(np.arange(size) * 50 // size * 50 + order * 50 // size))
    assert_uniform(np.bincount(order[1:] * 50 // size * 50 + order[:-1] * 50 // size))
    assert_uniform(np.bincount(np.diff(order) % size % 500))


def test_seeds_passes_and_purposes_share_no_order():
    orders = [permute(np.arange(2000) + 2000 * epoch, 2000, seed) for seed in range(3) for epoch in range(3)]
    orders += [permutation(2000, 0, purpose) for purpose in (1, 2)]
    assert max((a == b).sum() for i, a in enumerate(orders) for b in orders[:i]) < 10


def dealt(interleaving, positions):
    sources, own = np.full((2, len(positions)), -1)
    for source, places, positions_there in interleaving.deal(positions):
        sources[places], own[places] = source, positions_there
    return sources, own


@pytest.mark.parametrize(
    "weights",
    [[7, 3], [1, 1, 1], [5, 0, 2], [10**4, 1], [999] + [1] * 999, list(range(1, 1001)), [2**i for i in range(30)]],
    ids=lambda weights: f"{len(weights)} sources",
)
def test_every_prefix_holds_each_share(weights):
    interleaving, length = Interleaving(weights), 12_000
    sources, own = dealt(interleaving, np.arange(length))
    for source, weight in enumerate(weights):
        counts = np.cumsum(sources == source)
        assert np.abs(counts - np.arange(1, length + 1) * (weight / sum(weights))).max() < 2
        assert own[sources == source].tolist() == list(range(counts[-1]))
    assert interleaving.counts(length) == np.bincount(sources, minlength=len(weights)).tolist()


@pytest.mark.parametrize("start", [10**9, 2**53 + 1, 2**61])
def test_dealing_is_exact_far_into_a_run(start):
    shares = [Fraction(1, 3), Fraction(math.pi), Fraction(1, 10**9), Fraction(1, 10**30)]
    weights = integer_weights(shares)
    interleaving = Interleaving(weights)
    counts = interleaving.counts(start)
    assert min(weights) > 0
    assert all(abs(n - Fraction(start * w, sum(weights))) < 2 for n, w in zip(counts, weights, strict=True))
    for source, position in zip(*dealt(interleaving, start + np.arange(500)), strict=True):
        assert position == counts[source]
        counts[source] += 1
    assert counts == interleaving.counts(start + 500)

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from layoutrepro.core.stats import estimate, estimate_difference, estimate_share


def one_book(right, pages):
    return pd.DataFrame(
        {"right": right, "pages": pages}, pd.MultiIndex.from_product([range(len(right)), ["book"]])
    )


def test_with_one_book_the_interval_is_students_over_seeds():
    right = [50, 40, 10, 20, 25]
    expected = stats.ttest_1samp([n / 86 for n in right], 0).confidence_interval()
    assert estimate(one_book(right, 86))[1:3] == pytest.approx(expected)
    assert estimate_share(one_book(right, 86), 86)[1:3] == pytest.approx(expected)


def test_a_share_is_pooled_over_seeds():
    assert estimate_share(one_book([1, 0, 0], [1, 49, 0]), 50).value == pytest.approx(1 / 50)


def test_a_share_of_nothing_is_unknown():
    assert f"{estimate_share(one_book([0, 0], 0), 0):.0%}" == "n/a"


def test_unpaired_counts_are_refused():
    with pytest.raises(ValueError, match="same seeds"):
        estimate_difference(one_book([1, 2], 3), one_book([1], 3))


def test_no_interval_is_narrower_than_that_of_its_seeds():
    rng = np.random.default_rng(0)
    for seeds, books in product((2, 3, 5), (2, 8, 40)):
        right = rng.binomial(20, rng.uniform(0.3, 0.7, (seeds, 1)), (seeds, books))
        counts = pd.DataFrame(
            {"right": right.ravel(), "pages": 20}, pd.MultiIndex.from_product([range(seeds), range(books)])
        )
        low, high = stats.ttest_1samp(right.mean(axis=1) / 20, 0).confidence_interval()
        assert estimate(counts).low <= low < high <= estimate(counts).high


def test_with_one_seed_and_equal_books_the_interval_is_students_over_books():
    right = [9, 4, 7, 7, 5]
    counts = pd.DataFrame({"right": right, "pages": 10}, pd.MultiIndex.from_product([[0], range(5)]))
    assert estimate(counts)[1:3] == pytest.approx(
        stats.ttest_1samp(np.divide(right, 10), 0).confidence_interval()
    )

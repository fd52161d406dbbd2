import pandas as pd
import pytest
from scipy import stats

from layoutrepro.core.stats import estimate, estimate_difference, estimate_share
from layoutrepro.repro.study import store_results, stored_results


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


@pytest.mark.parametrize("text", ["1", "007", "NA", "1e5"])
def test_stored_text_stays_text(tmp_path, text):
    store_results(
        tmp_path, "r", pd.DataFrame({"dataset": ["d"], "books": text, "commit": text, "truth": text})
    )
    assert stored_results(tmp_path, "r").iloc[0].tolist() == ["d", text, text, text]

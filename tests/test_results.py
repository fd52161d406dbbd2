"Results on disk: today's, those of release 0.1.0, and publishing them."

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from conftest import run

from layoutrepro.core.io import COMMITTED_RESULTS, HOME
from layoutrepro.repro.results import read_rows, result_files, store_result, stored_result

RELEASED = (
    Path(__file__).parent / "cases" / "output_of_0.1.0.tar.xz"
)  # the smoke profile's, on generated data


@pytest.mark.parametrize("text", ["1", "007", "NA", "1e5"])
def test_stored_text_stays_text(tmp_path, text):
    store_result(tmp_path, "r", pd.DataFrame({"dataset": ["d"], "book": text, "commit": text, "truth": text}))
    assert stored_result(tmp_path, "r").iloc[0].tolist() == ["d", text, text, text]


def test_a_large_result_is_compressed_and_replaces_a_small_one(tmp_path):
    for count, name in [(1, "r.d.csv"), (300_000, "r.d.csv.gz"), (2, "r.d.csv")]:
        store_result(tmp_path, "r", pd.DataFrame({"dataset": "d", "value": range(count)}))
        assert [file.name for file in tmp_path.iterdir()] == [name] and len(
            pd.read_csv(tmp_path / name)
        ) == count


def test_nothing_is_packed_into_a_committed_cell():
    for file in result_files(COMMITTED_RESULTS):
        text = read_rows(file).select_dtypes(exclude=["number", "bool"]).drop_duplicates().astype(str)
        assert not text.stack().str.fullmatch(r"[\dx.e-]+([ ,|][\dx.e-]+)+").any(), file


def test_an_output_folder_of_the_first_release_is_redrawn_with_the_same_values(tmp_path, empty_cache):
    shutil.unpack_archive(RELEASED, tmp_path)
    files = {file: file.read_bytes() for file in (tmp_path / "results").iterdir()}
    before = pd.read_csv(tmp_path / "ledger.csv", index_col=["claim", "dataset"]).ours
    done = run("layoutrepro", "reproduce", "--replot", "--out", tmp_path)
    assert done.returncode == 0 and not empty_cache.exists(), done.stderr
    after = (
        pd.read_csv(tmp_path / "ledger.csv", index_col=["claim", "dataset"]).query("source == 'stored'").ours
    )
    assert len(before) > 100 and after[before.index].tolist() == pytest.approx(
        before.tolist(), nan_ok=True, abs=1e-5
    )
    assert files == {file: file.read_bytes() for file in (tmp_path / "results").iterdir()}


def test_publishing_replaces_a_result_and_all_that_is_drawn_from_it(tmp_path):
    "In a copy of the checkout, cut down to one result notebook and one other."
    for folder in ("layoutrepro", "data", "docs"):
        shutil.copytree(
            HOME / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.md", "__pycache__")
        )
    for file in ("settings.ini", "nbs/papers/teds_vs_pa.ipynb", "nbs/lib/core/errors.ipynb"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(HOME / file, tmp_path / file)
    (tmp_path / "README.md").write_text("<!-- figures/teds_vs_pa.md -->\n<!-- end -->")
    rows = (
        stored_result(COMMITTED_RESULTS, "teds_vs_pa")
        .query("dataset == 'generated-damaged'")
        .assign(teds=0.9375, pa=0.5)
    )
    store_result(tmp_path / "run" / "results", "teds_vs_pa", rows)

    code = "from layoutrepro import publish as p; p.NOTEBOOKS = {0: p.NOTEBOOKS['teds_vs_pa']}; "
    code += "p.publish(p.Path('run'))"
    done = run("python", "-c", code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    assert [file.name for file in result_files(tmp_path / "data" / "results", "teds_vs_pa")] == [
        "teds_vs_pa.generated-damaged.csv"
    ]
    assert pd.read_csv(tmp_path / "data" / "ledger.csv", index_col="claim").ours["table-disagreement"] == 1
    notebook = (tmp_path / "nbs" / "papers" / "teds_vs_pa.ipynb").read_text(encoding="utf-8")
    assert (
        "0.9375" in notebook
        and "injected-parameters" not in notebook
        and "0.9375" in (tmp_path / "README.md").read_text()
    )
    assert {file.suffix for file in (tmp_path / "figures").iterdir()} == {".png", ".md", ".tex", ".csv"}

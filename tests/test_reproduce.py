"The smoke profile through papermill, and the ways to ask for it wrongly."

import json
import os
import shutil
from collections import Counter

import pandas as pd
import pytest
from conftest import run, write_pubtables, write_toy_scans
from PIL import Image

from layoutrepro.core.io import HOME
from layoutrepro.pages.synthetic import collection
from layoutrepro.repro.ledger import read_claims
from layoutrepro.repro.results import read_rows
from layoutrepro.repro.runner import NOTEBOOKS, PAPER_NOTEBOOKS


def committed():
    files = [file for folder in ("data", "figures") for file in (HOME / folder).rglob("*") if file.is_file()]
    return {file: file.read_bytes() for file in [*files, *NOTEBOOKS.values()]}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    "A data folder, with generated material in the place of real."
    folder = tmp_path_factory.mktemp("data")
    write_toy_scans(folder / "pages")
    (predictions := folder / "tables" / "predictions").mkdir(parents=True)
    for name, cells in {"sample_gt": ["1.25", "1.26"], "sample_pred": ["1.26", "1.25"]}.items():
        tables = {"a": f"<table><tr><td>{cells[0]}<td>{cells[1]}<td>x", "b": "<table><tr><td>y"}
        (predictions / f"{name}.json").write_text(json.dumps(tables))
    write_pubtables(folder / "tables" / "pubtables")
    for n, page in enumerate(collection("clean", 10, purpose="clc")):
        (file := folder / "clc" / page.shape / f"{n}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(page.image).save(file)
    return folder


@pytest.fixture(scope="module")
def smoke(tmp_path_factory, data):
    out, before = tmp_path_factory.mktemp("smoke {run}"), committed()
    stranger = tmp_path_factory.mktemp("jupyter") / "kernels" / "python3"
    stranger.mkdir(parents=True)
    (stranger / "kernel.json").write_text('{"argv": ["false"], "display_name": "?", "language": "python"}')
    env = os.environ | {"JUPYTER_PATH": str(stranger.parents[1])}
    done = run("layoutrepro", "reproduce", "--profile", "smoke", "--data", data, "--out", out, env=env)
    assert done.returncode == 0, done.stderr
    assert committed() == before
    return out


def test_every_notebook_draws_and_every_row_says_where_it_came_from(smoke):
    for name in PAPER_NOTEBOOKS:
        assert (
            list((smoke / "figures").glob(f"{name}*.png"))
            and (smoke / "notebooks" / f"{name}.ipynb").exists()
        )
    endings = Counter(file.suffix for file in (smoke / "figures").iterdir())
    assert endings[".png"] == endings[".pdf"] and endings[".csv"] == endings[".md"] == endings[".tex"] > 20
    rows = pd.concat(map(read_rows, (smoke / "results").iterdir()))
    assert set(rows.profile) == {"smoke"} and rows[["dataset", "seed", "commit"]].notna().all(axis=None)
    assert rows.recipe.dropna().str.startswith("untrained").all()


def test_the_ledger_has_every_claim_and_no_verdict(smoke):
    ledger = pd.read_csv(smoke / "ledger.csv", index_col="claim")
    assert set(ledger.index) == set(read_claims().index) and set(ledger.verdict) == {"no verdict"}
    assert ledger.ours[[f"table-weight-{d}" for d in (1, 2, 3, 4)]].tolist() == [4, 2, 1, 0.5]


def test_the_data_folder_is_used(smoke):
    blind = pd.read_csv(smoke / "results" / "layout_blind.real-clean-model.csv")
    assert blind.kind.value_counts().to_dict() == {"manuscript": 1, "original": 5}
    ledger = pd.read_csv(smoke / "ledger.csv", index_col=["claim", "dataset"])
    assert (
        ledger.ours["dataset-pages", "real-clc"] == 10
        and ("pubtabnet-pa-gap", "real-pubtables") in ledger.index
    )
    assert ledger.ours["table-disagreement", "real-pubtabnet"] == 0.5


def test_replot_draws_the_stored_rows_and_trains_nothing(smoke, tmp_path, empty_cache):
    shutil.copytree(smoke / "results", tmp_path / "results")
    done = run("layoutrepro", "reproduce", "--replot", "--only", "layout_ablation", "--out", tmp_path)
    assert done.returncode == 0 and not empty_cache.exists()
    for name in ("layout_ablation.md", "layout_ablation.png"):
        assert (tmp_path / "figures" / name).read_bytes() == (smoke / "figures" / name).read_bytes()


def test_plain_papermill_at_quick_redraws_a_costly_result_and_says_so(tmp_path, empty_cache):
    notebook = NOTEBOOKS["layout_unabridged"]
    done = run("papermill", notebook, "out.ipynb", "-p", "profile", "quick", cwd=tmp_path)
    assert done.returncode == 0 and not empty_cache.exists(), done.stderr
    assert "Redrawn from the committed" in (tmp_path / "runs/quick/figures/layout_unabridged.md").read_text()
    assert set(pd.read_csv(tmp_path / "runs/quick/ledger.csv").source.dropna()) == {"committed"}


def test_a_mistyped_parameter_fails_plain_papermill(tmp_path):
    done = run("papermill", NOTEBOOKS["teds_vs_pa"], "out.ipynb", "-p", "profil", "full", cwd=tmp_path)
    assert done.returncode and "Did you mean 'profile'" in done.stderr.strip().splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["reproduce", "--profile", "qiuck"], "Did you mean 'quick'"),
        (["reproduce", "--profil", "quick"], "--profile"),
        (["reproduce", "--only", "layout_abaltion"], "Did you mean 'layout_ablation'"),
        (["reproduce", "--seeds", "0"], "--seeds"),
        (["reproduce", "--data", "nowhere"], "no data folder"),
        (["reproduce", "--data", "."], "no folder called pages"),
        (["reproduce", "--out", HOME], "make publish"),
        (["score", "nothing.json", "nothing.json"], "nothing.json"),
    ],
)
def test_a_mistake_is_one_line(arguments, message, tmp_path):
    done = run("layoutrepro", *arguments, cwd=tmp_path)
    [line] = done.stderr.splitlines()
    assert done.returncode == 2 and message in line


def test_a_smoke_run_cannot_be_published(smoke):
    done = run("layoutrepro", "publish", smoke)
    assert done.returncode == 2 and "only full or paper" in done.stderr

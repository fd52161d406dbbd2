"The cache and the runner."

import math
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from conftest import still_running

from layoutrepro.core import cache
from layoutrepro.core.cache import cache_file, cached, load_entry, task
from layoutrepro.core.device import Hardware
from layoutrepro.core.errors import UserError
from layoutrepro.core.parallel import run_all
from layoutrepro.experiments.layout.runs import LayoutRun, train_and_test
from layoutrepro.pages.images import PageSet
from layoutrepro.pages.training import Recipe
from layoutrepro.tables.pointer.dataset import Corpus, Dataset


@pytest.fixture
def root():
    @task("root", version=1)
    def root(n):
        return {"value": np.array(math.sqrt(n))}

    return root


def test_the_key_covers_settings_inputs_and_precision():
    pages = PageSet(np.zeros((40, 224, 224), np.uint8), ["C"] * 40, ["a book"] * 40)
    (other := pages.thumbnails.copy())[20, 100, 100] = 1
    run = LayoutRun(pages, {}, "flips", ("mask",), Recipe(), 0, Hardware())
    changes = [
        {},
        {"seed": 1},
        {"augmentation": "none"},
        {"recipe": Recipe(rate=1)},
        {"hardware": Hardware("cpu", "bf16")},
    ]
    changes += [
        {"train": pages._replace(thumbnails=other)},
        {"train": pages._replace(shapes=["L"] * 40)},
        {"tests": {"test": pages}},
    ]
    assert len({cache_file(train_and_test, replace(run, **change)) for change in changes}) == len(changes)


def test_the_key_follows_the_declared_version_and_not_the_code(root):
    rewritten, revised = (task("root", version)(lambda n: {"value": np.sqrt(n)}) for version in (1, 2))
    assert cache_file(root, 4) == cache_file(rewritten, 4) != cache_file(revised, 4)


@pytest.mark.parametrize("library", ["scikit-learn", "scipy", "rapidfuzz", "torch"])
def test_the_key_follows_the_libraries(root, library, monkeypatch):
    before = cache_file(root, 4)
    assert library in cache.library_versions()
    monkeypatch.setitem(cache.library_versions(), library, "0.0")
    assert cache_file(root, 4) != before


def test_what_the_key_cannot_see_is_refused(root):
    for argument in (object(), np.array([{}]), math.sqrt):
        with pytest.raises(TypeError):
            cache_file(root, argument)


DAMAGE = {
    "empty": lambda whole: b"",
    "cut short": lambda whole: whole[: len(whole) // 2],
    "one bit": lambda whole: whole[:190] + bytes([whole[190] ^ 1]) + whole[191:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_computed_again(root, empty_cache, damage):
    assert run_all(root, [(2,)])[0]["value"] == math.sqrt(2)
    whole = (file := cache_file(root, 2)).read_bytes()
    file.write_bytes(DAMAGE[damage](whole))
    assert load_entry(file) is None and run_all(root, [(2,)])[0]["value"] == load_entry(file)[
        "value"
    ] == math.sqrt(2)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_data_set_is_read_again(empty_cache, damage):
    before = Dataset(Corpus(most=(2, 1)))[0]
    [file] = empty_cache.iterdir()
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert all(map(np.array_equal, Dataset(Corpus(most=(2, 1)))[0].targets, before.targets))


def test_a_cache_that_cannot_be_written_is_one_line(root, empty_cache):
    empty_cache.touch()
    for attempt in (
        lambda: run_all(root, [(4,)]),
        lambda: cached(root, 4),
        lambda: Dataset(Corpus(most=(1, 1))),
    ):
        with pytest.raises(UserError, match="^Cannot write to the cache .* LAYOUTREPRO_CACHE"):
            attempt()


def test_finished_runs_outlive_a_failure(root, empty_cache):
    with pytest.raises(ValueError, match="domain|nonnegative"):
        run_all(root, [(4,), (-1,)], workers=1)
    assert cache_file(root, 4).exists() and not cache_file(root, -1).exists()


def test_a_dead_worker_is_one_line(empty_cache):
    with pytest.raises(UserError, match="worker died"):
        run_all(task("exit", version=1)(lambda: os._exit(1)), [()])


def test_a_cluster_gives_the_same_results_and_they_are_kept_here(root, dask, empty_cache):
    assert [found["value"] for found in run_all(root, [(4,), (9,)], scheduler=dask)] == [2, 3]
    assert load_entry(cache_file(root, 9))["value"] == 3


def test_a_worker_with_other_libraries_is_refused(root, empty_cache, monkeypatch):
    monkeypatch.setitem(cache.library_versions(), "numpy", "0.0")
    with pytest.raises(UserError, match="same environment"):
        run_all(root, [(4,)])
    assert not list(empty_cache.iterdir())


def test_sigterm_ends_a_reproductions_kernel_and_workers(tmp_path, empty_cache):
    command = [
        Path(sys.executable).parent / "layoutrepro",
        "reproduce",
        "--only",
        "gap_scores",
        "--out",
        tmp_path,
    ]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not list(empty_cache.glob(".*.partial")):  # a worker is writing a data set
        assert process.poll() is None
        time.sleep(0.05)
    descendants = process.children(recursive=True)
    process.terminate()
    assert process.wait(60) and len(descendants) > 1 and not still_running(descendants)


def test_an_unreadable_source_is_not_blamed_on_the_cache(tmp_path, empty_cache):
    with pytest.raises(UserError, match="There is no file .*gone.jsonl"):
        Dataset(replace(Corpus(), sources=(tmp_path / "gone.jsonl",)))

import math
import os
import shutil
from dataclasses import replace

import pytest
from conftest import run
from distributed import LocalCluster

from layoutrepro.core import cache
from layoutrepro.core.cache import cache_file
from layoutrepro.core.device import Hardware
from layoutrepro.core.errors import UserError
from layoutrepro.core.io import PACKAGE
from layoutrepro.core.parallel import run_all
from layoutrepro.pages.training import Recipe


def test_the_key_covers_settings_and_precision():
    trial = Trial("clean", True, ("mask",), Recipe(), 0, Hardware())
    changes = [
        {},
        {"seed": 1},
        {"setting": "varied"},
        {"recipe": Recipe(rate=1)},
        {"hardware": Hardware("cpu", "bf16")},
    ]
    assert len({cache_file(run_trial, replace(trial, **change)) for change in changes}) == len(changes)


def test_the_key_covers_the_code_that_computes_and_no_other():
    modules = {name.split(".")[-1] for name in code_behind(run_trial.__module__)}
    assert {"masking", "typefaces", "training", "depthwise"} <= modules
    assert not modules & {"style", "statistics", "charts", "experiments", "study"}


def test_editing_code_changes_the_key_and_editing_its_docstring_does_not(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "layoutrepro", ignore=shutil.ignore_patterns("__pycache__"))
    code = (
        "import layoutrepro.pages.masking as m, layoutrepro.core.cache as c; print(c.cache_file(m.binarise))"
    )
    keys, file = [], tmp_path / "layoutrepro" / "pages" / "images.py"
    for old, new in [("", ""), ("The page squeezed", "A page squashed"), ("SIDE = 224", "SIDE = 225")]:
        assert old in (source := file.read_text(encoding="utf-8"))
        file.write_text(source.replace(old, new), encoding="utf-8")
        keys.append(run("python", "-c", code, cwd=tmp_path, check=True).stdout)
    assert keys[0] == keys[1] != keys[2]


def test_finished_runs_outlive_a_failure(empty_cache):
    with pytest.raises(ValueError, match="domain|nonnegative"):
        run_all(math.sqrt, [(4,), (-1,)], workers=1)
    assert cache_file(math.sqrt, 4).exists() and not cache_file(math.sqrt, -1).exists()


def test_a_dead_worker_is_one_line(empty_cache):
    with pytest.raises(UserError, match="worker died"):
        run_all(os._exit, [(1,)])


def test_a_cluster_gives_the_same_results(empty_cache):
    with LocalCluster(
        n_workers=1, processes=False, host="127.0.0.1", protocol="tcp", dashboard_address=None
    ) as dask:
        assert run_all(math.comb, [(5, 2), (6, 2)], scheduler=dask.scheduler_address) == [10, 15]


def test_a_worker_with_other_code_is_refused(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "code_behind", lambda module: {module: "as it was before an export"})
    with pytest.raises(UserError, match="Restart the kernel"):
        run_all(math.sqrt, [(4,)])
    assert not empty_cache.exists()

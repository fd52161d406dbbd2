import csv
import json
import os
import shutil
from unittest.mock import Mock

import pytest
from conftest import run

from layoutrepro.core.errors import UserError
from layoutrepro.core.io import PACKAGE
from layoutrepro.tables import scoring
from layoutrepro.tables.scoring import score_files, score_tables, summary

TRUE = "<html><body><table><tbody><tr><td>é.25</td><td>é.26</td></tr></tbody></table></body></html>"
SWAPPED = "<table><tr><td>é.26</td><td>é.25</td></tr></table>"


def saved(file, tables, encoding="utf-8"):
    file.write_text(json.dumps(tables, ensure_ascii=False), encoding=encoding)
    return file


def test_the_command(tmp_path):
    names = ["right", "swapped", "missing", "null", "prose", "huge"]
    true = saved(tmp_path / "true.json", {name: {"html": TRUE} for name in names})
    pred = {"right": TRUE, "swapped": {"html": SWAPPED}, "null": None, "prose": "Sorry.", "extra": TRUE}
    pred = saved(tmp_path / "pred.json", pred | {"huge": "<table><tr>" + "<td>" * 6001})
    done = run("layoutrepro", "score", pred, true, "--out", tmp_path / "new" / "scores.csv")
    assert done.returncode == 0 and "scored 0: 4" in done.stdout and "no truth, left out: 1" in done.stdout
    assert "TEDS    0.3125" in done.stdout and "PA      0.1667" in done.stdout
    header, *rows = csv.reader((tmp_path / "new" / "scores.csv").read_text().splitlines())
    assert header == ["name", "teds", "teds_s", "pa", "cells", "error"]
    assert rows[:3] == [
        ["right", "1.0", "1.0", "1.0", "2", ""],
        ["swapped", "0.875", "1.0", "0.0", "2", ""],
        ["missing", "0.0", "0.0", "0.0", "2", "prediction: missing"],
    ]
    assert all(
        row[1] == "0.0" and word in row[5] for row, word in zip(rows[3:], ["neither", "no <table>", "6,000"])
    )


def test_an_unreadable_truth_is_left_out_and_sets_the_exit_status(tmp_path):
    pred, true = saved(tmp_path / "p", {"a": TRUE, "b": TRUE}), saved(tmp_path / "t", {"a": TRUE, "b": "?"})
    done = run("layoutrepro", "score", pred, true, "--out", tmp_path / "scores.csv")
    assert (
        done.returncode == 1 and "TEDS    1.0000" in done.stdout and "true tables, left out: 1" in done.stdout
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_folders_in_any_declared_encoding_pair_with_json(tmp_path, encoding):
    (folder := tmp_path / "pred").mkdir()
    declared = '<meta charset="windows-1252">' if encoding == "cp1252" else ""
    (folder / "A.HTM").write_text(declared + SWAPPED, encoding=encoding)
    for litter in ("._A.HTM", "Thumbs.db", "A.html.bak"):
        (folder / litter).write_bytes(b"\0\xff")
    true = saved(tmp_path / "true.json", {"a.png": TRUE}, "utf-8" if declared else encoding)
    assert score_files(folder, true, tmp_path / "out.csv") == ([("a.png", 0.875, 1, 0, 2, "")], [])


def test_an_undeclared_encoding_is_named_rather_than_misread(tmp_path):
    (tmp_path / "a.html").write_text(TRUE, encoding="cp1252")
    [score], _ = score_files(tmp_path, saved(tmp_path / "t.json", {"a": TRUE}), tmp_path / "out.csv")
    assert score.teds == 0 and "not UTF-8" in score.error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "as JSON"),
        ('{"a": "x"', "as JSON"),
        ("[]", "one object"),
        ('{"a": "", "a": ""}', "more than once"),
    ],
)
def test_bad_json_writes_nothing(tmp_path, text, message):
    (tmp_path / "pred.json").write_text(text)
    with pytest.raises(UserError, match=message):
        score_files(tmp_path / "pred.json", saved(tmp_path / "t.json", {"a": TRUE}), tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


def test_only_an_earlier_output_is_replaced(tmp_path):
    tables = saved(tmp_path / "tables.json", {"a": TRUE})
    with pytest.raises(UserError, match="not as this command writes it"):
        score_files(tables, tables, tables)
    assert json.loads(tables.read_text(encoding="utf-8")) == {"a": TRUE}
    assert score_files(tables, tables, tmp_path / "out.csv") == score_files(
        tables, tables, tmp_path / "out.csv"
    )


def test_pa_is_pooled_over_cells():
    wide = "<table><tr>" + "<td>x" * 6
    assert "PA      0.7500" in summary(*score_tables({"a": SWAPPED, "b": wide}, {"a": TRUE, "b": wide}))


def test_the_reference_convention_says_why_it_gives_zero():
    [score], _ = score_tables({"a": SWAPPED}, {"a": TRUE}, reference=True)
    assert score.teds == 0 and "<html><body>" in score.error


def test_workers_give_the_same_rows(monkeypatch):
    pred, true = {str(n): SWAPPED for n in range(0, 30, 2)}, {str(n): TRUE for n in range(30)}
    alone = score_tables(pred, true)
    monkeypatch.setattr(scoring, "WORTH_WORKERS", 0)
    assert score_tables(pred, true) == alone


def test_scoring_works_when_numba_has_nowhere_to_write(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "layoutrepro", ignore=shutil.ignore_patterns("__pycache__"))
    for blocked in (tmp_path / "layoutrepro" / "tables" / "__pycache__", tmp_path / "home"):
        blocked.touch()  # a file in a folder's place stops even root
    env = os.environ | dict.fromkeys(["HOME", "XDG_CACHE_HOME", "LAYOUTREPRO_CACHE"], str(tmp_path / "home"))
    files = saved(tmp_path / "pred.json", {"a": SWAPPED}), saved(tmp_path / "true.json", {"a": TRUE})
    done = run(
        "python", "-c", "from layoutrepro.cli import main; main()", "score", *files, cwd=tmp_path, env=env
    )
    assert done.returncode == 0 and "TEDS    0.8750" in done.stdout, done.stderr


def test_a_full_disk_leaves_the_earlier_scores(tmp_path, monkeypatch):
    tables = saved(tmp_path / "tables.json", {"a": TRUE})
    score_files(tables, tables, out := tmp_path / "out.csv")
    before = out.read_bytes()
    monkeypatch.setattr(csv, "writer", Mock(side_effect=OSError("No space left on device")))
    with pytest.raises(OSError):
        score_files(tables, tables, out)
    assert out.read_bytes() == before and len(list(tmp_path.iterdir())) == 2

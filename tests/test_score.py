import csv
import json
import os
import shutil
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from conftest import cases, run

from layoutrepro.core.errors import UserError
from layoutrepro.core.io import PACKAGE
from layoutrepro.tables import scoring
from layoutrepro.tables.conventions import CONVENTIONS
from layoutrepro.tables.documents import tables_in
from layoutrepro.tables.markup import from_html, to_html
from layoutrepro.tables.otsl import from_otsl, to_otsl
from layoutrepro.tables.pubtables import read_pubtables
from layoutrepro.tables.pubtabnet import read_json_lines
from layoutrepro.tables.recognition import recognise
from layoutrepro.tables.scoring import score_files, score_tables
from layoutrepro.tables.teds import teds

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
    assert score_files(folder, true, tmp_path / "out.csv") == ([("a.png", 0.875, 1, 0, 2, "")], [], [])


def test_an_undeclared_encoding_is_named_rather_than_misread(tmp_path):
    (tmp_path / "a.html").write_text(TRUE, encoding="cp1252")
    [score], *_ = score_files(tmp_path, saved(tmp_path / "t.json", {"a": TRUE}), tmp_path / "out.csv")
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
    assert "PA      0.7500" in str(score_tables({"a": SWAPPED, "b": wide}, {"a": TRUE, "b": wide}))


@pytest.mark.parametrize("case", cases("as_emitted"), ids=lambda case: case["name"])
def test_what_recognisers_emit(case):
    rows = score_tables(
        {"a": case["pred"]}, {"a": case["truth"]}, *(option[2:] for option in case["options"])
    ).rows
    assert [[row.teds, row.pa] for row in rows] == case["teds_and_pa"]
    assert [row.name for row in rows] == (["a"] if len(rows) == 1 else ["a#1", "a#2"])


def test_the_gap_authors_output_gets_their_scores(tmp_path):
    file = saved(tmp_path / "output.json", expected := cases("gap_paper_scores"))
    done = run("layoutrepro", "score", file, file, "--gap-paper", "--out", out := tmp_path / "scores.csv")
    found = pd.read_csv(out, index_col="name")[columns := ["teds", "teds_s", "pa"]]
    assert done.returncode == 0 and np.allclose(
        found, pd.DataFrame(expected).T[columns].astype(float), atol=1e-12
    )


ONE, OTHER = "<table><tr><td>a</td></tr></table>", "<table><tr><td>b</td></tr></table>"


@pytest.mark.parametrize(
    ("document", "texts"),
    [
        (f"<think>{OTHER}</think>{ONE}", ["a"]),
        (f"<think>I never stop. {ONE}", ["a"]),
        (f"Use <table> and </table>: {ONE} and end with </table>.", ["a"]),
        (f"<!-- {OTHER} -->{ONE}", ["a"]),
        (f"{ONE[:-8]}{OTHER}", ["a", "b"]),
        (f"{ONE}\r\n\r\n|b|\r\n|-|\r\n\r\n{ONE}", ["a", "b", "a"]),
        ("```markdown\n| a | b |\n|---|---|\n```", ["ab"]),
        (
            "<doctag><otsl><fcel>a<nl><fcel>b<fcel>c<nl><caption>T</caption></otsl><otsl><fcel>d</otsl>",
            ["abc", "d"],
        ),
        ("Old Mac\r\r|a|\r|-|\r|b|\r", ["ab"]),
        ("<answer>\n| a |\n|---|\n| b |\n</answer>", ["ab"]),
        ("1. The table:\n    | a |\n    |---|\n    | b |\nHope this helps.", ["ab"]),
        ("Use <td> cells: <tr><td>a</td></tr>", ["a"]),
        ("Here it is:\n```\nC C NL C C NL\n```", [""]),
        ("a | b, or vitamin C", []),
        (f"A draft: {OTHER}</think>{ONE}", ["a"]),
        (f'{ONE}<table summary="p > 0.05"><style></style><tr><td>b</table>', ["a", "b"]),
        ("Each <tr> is a row: <tr><td>a</td></tr>", ["a"]),
        ("<fcel>a<nl>\n<fcel>b<nl>\nSome text.\n<fcel>c</fcel><nl>", ["ab", "c"]),
        ("I use <fcel> for cells, and no <otsl>:\n```\n<fcel>a<nl><fcel>b\n```", ["ab"]),
    ],
)
def test_every_table_of_a_document_is_found_once(document, texts):
    assert ["".join(cell.text for cell in from_html(html).cells) for html in tables_in(document)] == texts


@pytest.mark.parametrize(
    "tokens",
    ["fcel lcel nl fcel ecel nl", "C-tag L-tag NL-tag C-tag C-tag NL-tag", ["C", "L", "NL", "C", "C"]],
)
def test_otsl_in_any_spelling_has_its_structure(tmp_path, tokens):
    files = (
        saved(tmp_path / "p", {"a": tokens}),
        saved(tmp_path / "t", {"a": "<table><tr><td colspan=2>a<tr><td>b<td>"}),
    )
    assert score_files(*files, tmp_path / "out.csv").rows[0].teds_s == 1


@pytest.mark.parametrize("name", ["lines.json", "lines.txt", "lines.otsl", "lines"])
@pytest.mark.parametrize("count", [1, 2])
def test_json_lines_under_any_ending(tmp_path, name, count):
    html = {"structure": {"tokens": ["<tr>", "<td>", "</td>", "</tr>"]}, "cells": [{"tokens": ["a"]}]}
    lines = [json.dumps({"filename": f"{n}.png", "html": [html, ONE][n]}) for n in range(count)]
    (tmp_path / name).write_text("\n".join(lines))
    pred = saved(tmp_path / "pred.json", {"0.png": ONE, "1.png": ONE})
    assert [row.teds for row in score_files(pred, tmp_path / name, tmp_path / "out.csv").rows] == [1] * count


def test_folders_of_markdown(tmp_path):
    files = {
        "truth/a.md": ONE + OTHER,
        "truth/README.md": "No table.",
        "pred/a.MD": "|b|\n|-|",
        "pred/a.txt": "A log.",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    for pred, true in (("pred", "truth"), ("pred/a.MD", "truth/a.md")):
        rows = score_files(tmp_path / pred, tmp_path / true, tmp_path / "out.csv", "plain").rows
        assert [(row.name, row.teds) for row in rows] == [("a.md#1", 0), ("a.md#2", 1)]


def test_the_converters_folders_are_read_as_they_are(real_data, tmp_path):
    engines = real_data / "tables" / "engines"
    assert [
        row.teds for row in score_files(engines / "truth", engines / "truth", tmp_path / "out.csv").rows
    ] == [1] * 55
    assert (
        np.mean(
            [
                row.teds
                for row in score_files(
                    engines / "docling", engines / "truth", tmp_path / "out.csv", "plain"
                ).rows
            ]
        )
        > 0.8
    )


def test_bad_arguments_raise_a_user_error():
    calls = [
        lambda: read_json_lines("no such file.jsonl"),
        lambda: read_pubtables("no such folder"),
        lambda: to_otsl("no table"),
        lambda: from_otsl(7),
        lambda: from_html(b"<table>"),
        lambda: to_html(ONE),
        lambda: teds(ONE, None),
        lambda: recognise("tables.jsonl"),
    ]
    for call in calls:
        with pytest.raises(UserError):
            call()
    assert to_otsl(ONE) == to_otsl(from_html(ONE))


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


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_wrong_markdown_header_costs_something_under_every_convention(convention):
    pred, true = (f"| {title} |\n|---|\n| c |" for title in "ab")
    [row] = score_tables({"a.doctags.txt": pred}, {"a.md": true}, convention).rows
    assert 0.5 < row.teds < 1 and (row.pa, row.cells) == (0.5, 2)

"The lessons. `nbdev_test` runs the solutions; here the blanks must fail, and kindly."

import math
import os
import re
from contextlib import suppress
from functools import partial

import nbformat
import numpy as np
import pytest
from conftest import run
from scipy.special import entr
from scipy.stats import binom

from layoutrepro.workshop import checks, setup
from layoutrepro.workshop.checks import NotYet
from layoutrepro.workshop.setup import WORKSHOP, learner_versions


@pytest.mark.parametrize("file", learner_versions(), ids=lambda file: file.stem)
def test_every_blank_fails_with_advice(file):
    notebook = nbformat.read(file, 4)
    assert notebook == learner_versions()[file], "run `make export`"
    code, namespace = [cell.source for cell in notebook.cells if cell.cell_type == "code"], {}
    exercises = [source for source in code if "checks.check_" in source]
    for source in code[: code.index(exercises[0])]:
        exec(source, namespace)
    assert len(exercises) == 5
    for source in exercises:
        with pytest.raises(NotYet, match="still blank"):
            exec(source, namespace)


def test_a_prepared_folder_works_offline_and_keeps_a_learners_work(tmp_path, monkeypatch):
    (weights := tmp_path / "hub" / ("c" * 40) / "model.safetensors").parent.mkdir(parents=True)
    weights.write_text("weights")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: str(weights))
    monkeypatch.setattr(setup, "IMPORT_CHECKS", {"a library": "import nothing_of_this_name"})
    (folder := tmp_path / "lessons").mkdir()
    (folder / "layout.ipynb").write_text("my answers")

    assert not setup.prepare_workshop(folder)
    assert (folder / "layout.ipynb").read_text() == "my answers" and (folder / "tables.ipynb").exists()
    code = (
        "from layoutrepro.workshop.setup import *; use_workshop_folder(); import huggingface_hub as hub; "
        "print(open(hub.hf_hub_download('timm/' + BACKBONE, 'model.safetensors')).read())"
    )
    assert (
        run("python", "-c", code, cwd=folder, env=os.environ | {"HF_HUB_OFFLINE": "1"}).stdout == "weights\n"
    )


def lesson(name):
    "The namespace of a learner's lesson, with every exercise left blank, and no training."
    namespace = {}
    for cell in nbformat.read(WORKSHOP / f"{name}.ipynb", 4).cells:
        if cell.cell_type == "code" and not re.search(
            r"fine_tune\(|accuracy\('|trained_pointer\(", cell.source
        ):
            with suppress(NotYet):
                exec(cell.source, namespace)
    return namespace


def mirrored_in_place(page):
    page[:] = page[:, ::-1].copy()
    return page


def loss_in_place(scores, right, positions):
    weight = checks.right_weights(checks.right_distances(positions, right))
    weight[right] = 1
    scores += weight.log()
    return -scores.log_softmax(0)[right]


def loss_by_loop(scores, right, positions):
    weights = [
        max(8 / 2 ** int((at - positions[right]).abs().sum()), 0.5) if n != right else 1
        for n, at in enumerate(positions)
    ]
    return math.log(sum(w * math.exp(s) for w, s in zip(weights, scores))) - float(scores[right])


def without_first_row(rows):
    del rows[0]
    return rows


MIRRORS = {"C": "C_mirror", "C_mirror": "C", "L": "L_mirror", "L_mirror": "L"}
ANSWERS = {  # right answers; and wrong ones, each with its hint or with none
    "mirror_page": (
        [np.fliplr, mirrored_in_place, lambda page: [list(row)[::-1] for row in page]],
        {np.flipud: "top to bottom", np.flip: "both axes", np.transpose: None},
    ),
    "mirror_label": (
        [lambda label: MIRRORS.get(label, label)],
        {
            str: "changes sides",
            lambda label: (MIRRORS | {"U": "U_flipped", "U_flipped": "U"}).get(label, label): "upside down",
            lambda label: f"{label}_mirror": None,
        },
    ),
    "skeleton": (
        [lambda u, v, t: (u >= t) | (v >= t), lambda u, v, t: np.where(np.maximum(u, v, out=u) > t, 1, 0)],
        {
            lambda u, v, t: (u > t) & (v > t): "either",
            lambda u, v, t: u > t: "both responses",
            lambda u, v, t: u + v > t: None,
        },
    ),
    "chance": (
        [lambda k, n, p: 1 - binom.cdf(k - 1, n, p), lambda k, n, p: binom.pmf(range(k, n + 1), n, p).sum()],
        {
            binom.pmf: "exactly",
            lambda k, n, p: binom.pmf(range(k, n), n, p).sum(): "full marks",
            lambda k, n, p: p**k: None,
        },
    ),
    "most_wanted": (
        [lambda p: int((p * np.log2(p)).sum(1).argmin()), lambda p: np.argsort(entr(p).sum(1))[-1:]],
        {
            lambda p: np.argmax(entr(p).sum()): "axis=1",
            lambda p: entr(p).sum(1).argmin(): "minus sign",
            lambda p: entr(p).argmax(): None,
            lambda p: p.var(1).argmin(): None,
        },
    ),
    "position_accuracy": (
        [
            lambda p, t: np.mean([p.pop(at, None) == text for at, text in t.items()]),
            lambda p, t: len(p.items() & t.items()) / len(t),
        ],
        {
            lambda p, t: len(p.items() & t.items()): "a count",
            lambda p, t: sum(a == b for a, b in zip(p.values(), t.values())) / len(t): "by order",
            lambda p, t: len(p.keys() & t.keys()) / len(t): None,
        },
    ),
    "distances": (
        [
            lambda at, n: [abs(r - at[n][0]) + abs(c - at[n][1]) for r, c in at],
            lambda at, n: at.sub_(at[n].clone()).abs_().numpy().sum(1),
        ],
        {lambda at, n: (at - at[n]).sum(1).abs(): "cancel", lambda at, n: (at - at[n]).abs().sum(): None},
    ),
    "weights": (
        [
            lambda d, alpha: np.maximum(alpha * 0.5 ** d.numpy(), 0.5),
            lambda d, alpha: [max(alpha / 2 ** int(n), 0.5) for n in d],
        ],
        {
            lambda d, alpha: alpha / 2**d: "under 0.5",
            lambda d, alpha: (alpha // 2**d).clamp(min=0.5): "rounds down",
            lambda d, alpha: (alpha / (2 * d)).clamp(min=0.5): None,
        },
    ),
    "loss": (
        [loss_in_place, loss_by_loop, lambda *case: loss_in_place(*case)[None].requires_grad_()],
        {
            lambda s, n, at: -s.log_softmax(0)[n]: "plain cross-entropy",
            lambda *case: -loss_by_loop(*case): "minus",
            lambda s, n, at: s.softmax(0)[n]: None,
        },
    ),
}


@pytest.mark.parametrize("exercise", ANSWERS)
def test_right_answers_pass_and_wrong_ones_get_only_a_true_hint(exercise):
    check, (right, wrong) = getattr(checks, f"check_{exercise}"), ANSWERS[exercise]
    for answer in right:
        check(answer)
    for answer, hint in wrong.items():
        with pytest.raises(NotYet) as caught:
            check(answer)
        _, *hints = str(caught.value).split("Hint:")
        assert [hint in each for each in hints] == [True] * bool(hint), str(caught.value)
        assert not re.search(r"you gave (.*), and the answer is \1\.", str(caught.value))


def test_the_table_lesson_works_with_exercises_skipped(capsys):
    namespace = lesson("tables")
    namespace["draw_weights"](alpha=3, row=0, column=8)
    [solved] = (
        c.source
        for c in nbformat.read(WORKSHOP / "solutions" / "tables.ipynb", 4).cells
        if "def my_gap_loss" in c.source
    )
    exec(solved, namespace)
    assert "ours stands in" in (said := capsys.readouterr().out) and "✓ `my_gap_loss`" in said

    namespace["distances"] = lambda at, n: (at - at[n]).abs().sum(1).tolist()
    namespace["weights"] = hers = lambda d, alpha=8: np.maximum(alpha / 2 ** d.numpy(), 0.5)
    exec(solved, namespace)
    assert capsys.readouterr().out.startswith("✓") and namespace["weights"] is hers

    check = partial(checks.check_deceiver, rows=namespace["rows"], as_html=namespace["as_html"])
    for right in (without_first_row, lambda rows: np.array([["", "", ""], *rows])):
        check(right)
    for wrong, message in {
        list: "PA is still high",
        lambda rows: rows[:2]: "too much",
        lambda rows: rows[0]: "list of rows",
    }.items():
        with pytest.raises(NotYet, match=message):
            check(wrong)


def test_an_error_in_an_answer_names_the_case_and_is_no_blank():
    with pytest.raises(RuntimeError) as caught:
        checks.check_weights(lambda d, alpha: alpha / 2 ^ d)
    assert re.search(r"α = 8.*`\*\*`", *caught.value.__notes__, re.DOTALL)
    with pytest.raises(NotYet, match="For U, "):
        checks.check_mirror_label(MIRRORS.get)


def test_a_pasted_table_keeps_its_cells(capsys):
    namespace, text = lesson("tables"), '\t"two\nlines"\tC:\\new\r\n名前\t"say ""hi"""\t<b>\r\n'
    assert namespace["pasted"](text) == [["", "two\nlines", "C:\\new"], ["名前", 'say "hi"', "<b>"]]
    assert namespace["pasted"]('\n"\t1\nc\t2') == [[], ['"', "1"], ["c", "2"]]
    namespace["compare"](text, text.replace("名前", "名"))
    assert "PA 0.833" in capsys.readouterr().out

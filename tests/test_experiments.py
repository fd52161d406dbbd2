"The arms of an experiment must differ, and only as they are meant to."

from dataclasses import replace

import numpy as np
import pytest
from conftest import write_pubtables

from layoutrepro.core.parallel import run_all
from layoutrepro.core.training import Schedule
from layoutrepro.experiments.layout import plans
from layoutrepro.experiments.layout.ablation import ablation, masking_readings, tune_ablation
from layoutrepro.experiments.layout.plans import ABLATION_ARMS, PAGE_COUNTS, READINGS, Pages, final_accuracy
from layoutrepro.experiments.layout.router import router_ablation
from layoutrepro.experiments.layout.runs import training_copies
from layoutrepro.experiments.layout.sweeps import flip_controls, learning_curves, planted_shortcut
from layoutrepro.experiments.tables.pointer import CONDITIONS, POINTER_ARMS, pointer_runs, tune_pointer_losses
from layoutrepro.experiments.tables.runs import new_network, trained_weights
from layoutrepro.experiments.tables.sweeps import (
    BASELINE,
    GAP,
    PAIR,
    VARIANTS,
    baselines,
    image_plan,
    pairs_plan,
    variants_plan,
)
from layoutrepro.pages.masking import binarise, separator_mask
from layoutrepro.repro.profiles import Experiment
from layoutrepro.tables.pointer.dataset import Corpus, for_tuning
from layoutrepro.tables.pointer.train import PointerLoss
from layoutrepro.tables.typesetting import generated_table

SMOKE = Experiment("smoke")


def outputs(rows):
    return [tuple(part.confidence) for _, part in rows[rows.dataset == rows.dataset.max()].groupby("arm")]


def test_the_ablations_arms_train_on_what_their_names_say():
    pages = Pages(SMOKE).get("clean", "train", 0)
    copies = {name: training_copies(pages, *arm[:2])[0] for name, arm in ABLATION_ARMS.items()}
    for plain, flipped, method in [("binary", "flips", binarise), ("masking", "both", separator_mask)]:
        expected = np.stack([method(small) for small in pages.thumbnails])
        assert np.array_equal(copies[plain], expected) and len(copies[flipped]) == 4 * len(expected)
        assert (copies[flipped][8:16] == expected[..., ::-1]).mean() > 0.999


@pytest.mark.parametrize(
    ("experiment", "count"),
    [
        (ablation, 4),
        (masking_readings, 4),
        (flip_controls, 4),
        (planted_shortcut, 4),
        (router_ablation, 4),
        (learning_curves, 3),
    ],
)
def test_each_layout_arm_gives_its_own_predictions(experiment, count):
    assert len(set(outputs(experiment(SMOKE)))) == count


def test_settings_are_chosen_on_validation_pages_that_are_in_no_other_set(monkeypatch):
    seen = []
    monkeypatch.setattr(
        plans, "run_all", lambda task, jobs, *rest: seen.extend(jobs) or run_all(task, jobs, *rest)
    )
    tuned = tune_ablation(pages := Pages(SMOKE), "clean")
    assert {name for (run,) in seen for name in run.tests} == {"validation"}
    books = [set(pages.get("clean", purpose, 0).books) for purpose in PAGE_COUNTS]
    assert len(set.union(*books)) == sum(map(len, books))
    readings = final_accuracy(tuned.reading_rows, "arm")
    assert tuned.arms["both"] in [READINGS[name] for name in readings.index[readings == readings.max()]]


@pytest.mark.parametrize(
    "losses",
    [PAIR, VARIANTS, {arm: loss for arm, (loss, *_) in POINTER_ARMS.items()}],
    ids=["pair", "variants", "pointer"],
)
def test_each_pointer_loss_trains_other_weights_from_the_same_start(losses):
    [baseline] = baselines(SMOKE, Corpus(most=(4, 1)), range(1))
    runs = [replace(baseline, loss=loss, schedule=Schedule(2, 2, 1e-2)) for loss in losses.values()]
    assert len({new_network(run).box_key.weight.detach().numpy().tobytes() for run in runs}) == 1
    assert len({trained_weights(run)["box_key.weight"].tobytes() for run in runs}) == len(runs)


def test_the_plans_give_each_arm_its_loss():
    assert {(arm, run.loss.form) for arm, run in pairs_plan(SMOKE)} == {
        (BASELINE, "cross_entropy"),
        (GAP, "gap"),
    }
    assert {arm: run.loss for arm, run in variants_plan(SMOKE)} == VARIANTS
    assert [(bool(run.config.image), run.loss.form) for _, run in image_plan(SMOKE)] == [
        (False, "cross_entropy"),
        (True, "cross_entropy"),
        (True, "gap"),
    ]
    runs = [
        run
        for changes in CONDITIONS.values()
        for run in pointer_runs(Experiment("full"), PointerLoss(), range(1), **changes)
    ]
    assert len({(run.corpus, run.config) for run in runs}) == len(CONDITIONS)


def test_the_pointer_search_sees_neither_test_tables_nor_test_seeds(tmp_path):
    write_pubtables(tmp_path / "tables" / "pubtables")
    full = Experiment("full", tmp_path)
    [searched], [final] = (
        pointer_runs(full, PointerLoss(), range(1), tuning=tuning) for tuning in (True, False)
    )
    assert searched.corpus == replace(final.corpus, tuning=True) and not final.corpus.tuning
    assert not for_tuning(generated_table(0, "val")).split
    assert tune_pointer_losses(SMOKE)[1].seed.min() >= max(seeds for *_, seeds in POINTER_ARMS.values())

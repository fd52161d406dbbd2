"""Each cached task at toy size, against recorded numbers.

A failure means that a task's behaviour has changed, so its cached results are stale. If the change is meant,
raise the task's version, and record it again with `LAYOUTREPRO_RECORD=1 pytest tests/test_golden.py`.
"""

import json
import os
import re
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import cv2
import numpy as np
import pytest

from layoutrepro.core.device import Hardware
from layoutrepro.core.io import PACKAGE
from layoutrepro.core.training import Schedule
from layoutrepro.experiments.layout.plans import COSTS
from layoutrepro.experiments.layout.router import router_weights
from layoutrepro.experiments.layout.runs import AUGMENTATIONS, LayoutRun, generate_pages, train_and_test
from layoutrepro.experiments.tables.runs import (
    PointerRun,
    end_to_end_test,
    gradient_test,
    pointer_test,
    trained_weights,
)
from layoutrepro.experiments.tables.scorers import recogniser_test
from layoutrepro.pages.images import PageSet
from layoutrepro.pages.reflections import LABELS, picture
from layoutrepro.pages.router.train import RouterConfig
from layoutrepro.pages.synthetic import SETTINGS
from layoutrepro.pages.training import TOY
from layoutrepro.tables.pointer.dataset import Corpus, describe_dataset
from layoutrepro.tables.pointer.model import PointerConfig, SwinConfig
from layoutrepro.tables.pointer.train import PointerLoss
from layoutrepro.tables.recogniser.train import RecogniserConfig, recogniser_weights

GOLDEN = Path(__file__).parent / "cases" / "golden.json"
CORPUS = Corpus(most=(6, 3), images=True)
CONFIG = PointerConfig(16, 1, 2, SwinConfig(32, 4, 8, (1,), (1,), 4), "tags and boxes")
POINTER_RUN = PointerRun(CORPUS, CONFIG, Schedule(4, 3, 1e-2), 0, Hardware(), PointerLoss("gap"))
RECOGNISER_CONFIG = RecogniserConfig(Corpus(most=(6, 0)), 3, ((8, 1),) * 3, Schedule(3, 1000, 1e-2))


def layout_run(augmentation, preprocessing, **more):
    "On fixed pictures, so that a change to the generator does not show here."
    noise = np.random.default_rng(0).integers(256, size=(8, 224, 224))
    pictures = np.stack([cv2.resize(255 * picture(label).view(np.uint8), (224, 224)) for label in LABELS])
    pages = PageSet(np.maximum(pictures, noise).astype(np.uint8), list(LABELS), ["a book"] * 8)
    recipe = replace(TOY, backbone="test_convnext", head_steps=3, steps=3)
    return train_and_test, LayoutRun(
        pages, {"test": pages}, augmentation, preprocessing, recipe, 0, Hardware(), **more
    )


CASES = {
    **{f"{setting} pages": (generate_pages, setting, 8, 0, "train") for setting in (*SETTINGS, "planted")},
    **{f"augmentation: {name}": layout_run(name, ("binary", "mask", "inverted")) for name in AUGMENTATIONS},
    "active learning": layout_run("flips", ("mask",), acquisition="entropy", budgets=(2, 4)),
    "router": (
        router_weights,
        RouterConfig(steps=2, batch=8, held_out=2, learning_rate=1e-3, scenes=False),
        Hardware(),
    ),
    "data set": (describe_dataset, CORPUS),
    "pointer weights": (trained_weights, POINTER_RUN),
    "fine-tuned pointer": (
        trained_weights,
        replace(POINTER_RUN, loss=PointerLoss("gap_as_released", shuffled=True), start=POINTER_RUN),
    ),
    **{test.task_name: (test, POINTER_RUN) for test in (end_to_end_test, pointer_test, gradient_test)},
    "recogniser": (recogniser_weights, RECOGNISER_CONFIG, Hardware()),
    "router with scenes": (
        router_weights,
        RouterConfig(steps=2, batch=32, held_out=2, learning_rate=1e-3),
        Hardware(),
    ),
    "shipped recogniser": (recogniser_test, Corpus(most=(0, 6)), ""),
}


def sketch(arrays):
    "A few projections of all the numbers. Unlike a digest, they survive another processor's rounding."
    numbers = [
        np.ravel(array) for name, array in arrays.items() if array.dtype.kind in "biuf" and name not in COSTS
    ]
    centred = (values := np.concatenate(numbers).astype(float)) - values.mean()
    waves = np.cos(np.outer(np.arange(1, 7), np.arange(len(values)))) / np.sqrt(len(values))
    return [float(f"{value:.5g}") for value in (values.std(), values.mean(), *(waves @ centred))]


def is_pinned(library):
    return (
        f"{library}=={version(library).partition('+')[0]}" in (PACKAGE.parent / "constraints.txt").read_text()
    )


@pytest.mark.skipif(
    sys.platform != "linux" or not all(map(is_pinned, ["torch", "pillow", "opencv-python-headless"])),
    reason="other versions of these libraries draw other pages, and have other cache keys",
)
@pytest.mark.parametrize("name", CASES)
def test_a_task_does_what_its_version_did(name, empty_cache):
    function, *arguments = CASES[name]
    golden, found = json.loads(GOLDEN.read_text()), sketch(function(*arguments))
    if os.environ.get("LAYOUTREPRO_RECORD") and golden.get(name, {}).get("version") != function.task_version:
        golden[name] = {"version": function.task_version, "sketch": found}
        GOLDEN.write_text(
            "{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in golden.items()) + "\n}\n"
        )
    assert golden[name]["version"] == function.task_version, "record the new version"
    assert found == pytest.approx(golden[name]["sketch"], abs=0.01 * found[0]), "raise the task's version"


def test_every_task_has_a_case():
    declared = {
        name
        for file in PACKAGE.rglob("*.py")
        for name in re.findall(r'@task\("(.+?)"', file.read_text("utf-8"))
    }
    assert declared == {function.task_name for function, *_ in CASES.values()}

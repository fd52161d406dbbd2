"Active learning, and the widget that drives it."

from types import SimpleNamespace

import ipywidgets as widgets
import numpy as np
import pytest
from PIL import Image

from layoutrepro.pages.active import ACQUISITIONS, Learner, active_learning
from layoutrepro.pages.data.labels import read_labelled_pages
from layoutrepro.pages.labelling import label_pages
from layoutrepro.pages.reflections import LABELS
from layoutrepro.pages.training import TOY

POOL = np.random.default_rng(0).random((10, 32, 32)) > 0.5


def test_each_label_is_asked_for_once_and_every_function_starts_alike():
    starts = set()
    for acquisition in ACQUISITIONS:
        asked, learner = [], Learner(POOL, acquisition, TOY)
        labeller = lambda page, asked=asked: asked.append(page) or LABELS[page % 8]  # noqa: E731
        assert [len(asked) for _ in active_learning(learner, labeller, [3, 5])] == [3, 5]
        assert len(set(asked)) == 5 and list(learner.known) == asked
        starts.add(tuple(asked[:3]))
    assert len(starts) == 1


def buttons(widget):
    if isinstance(widget, widgets.Button):
        return {widget.description: widget}
    return {
        name: found for child in getattr(widget, "children", ()) for name, found in buttons(child).items()
    }


@pytest.fixture
def scans(tmp_path):
    for number, view in enumerate(POOL[:4]):
        Image.fromarray(view).save(tmp_path / f"={number}.png")
    (tmp_path / "<b>broken.png").touch()
    return tmp_path


def test_clicks_are_saved_undone_and_resumed(scans):
    widget = label_pages(scans, labels := scans / "labels.csv", recipe=TOY, batch=2)
    assert "&lt;b&gt;broken.png" in widget.status.value
    for name in ("C", "L_flipped", "none"):
        (clicked := buttons(widget)[name]).click()
    clicked.click()  # the second half of a double click
    assert read_labelled_pages(labels).shapes == ["C", "L_flipped", "none"]

    resumed = label_pages(scans, labels, recipe=TOY, batch=2)
    for name in ("Undo", "O", "U"):
        buttons(resumed)[name].click()
    assert read_labelled_pages(labels).shapes == ["C", "L_flipped", "O", "U"]
    assert "No page is left" in resumed.status.value and list(buttons(resumed)) == ["Undo"]


@pytest.mark.parametrize("acquisition", ["entropy", "margin"])
def test_the_learner_asks_about_the_page_that_it_is_least_sure_of(acquisition):
    sureness = np.array([0.9, 0.6, 0.99, 0.51, 0.7])
    learner = Learner(sureness, acquisition, TOY)
    learner.classifier = SimpleNamespace(probabilities=lambda pages: np.stack([pages, 1 - pages], axis=1))
    assert learner.wanted() == [3, 1, 4, 0, 2]
    learner.teach(3, "C")
    assert learner.wanted() == [1, 4, 0, 2]


@pytest.mark.parametrize("classes", [["map", "letter"], ["one_column", "several_columns"]])
def test_a_learner_takes_classes_of_the_users_own(classes):
    *_, classifier = active_learning(
        Learner(POOL, recipe=TOY, classes=classes), lambda page: classes[page % 2], [4]
    )
    assert classifier.probabilities(POOL[:3]).shape == (3, 2)

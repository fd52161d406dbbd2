"Active learning, and the widget that drives it."

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from archives import rows
from PIL import Image

from layoutrepro.pages.active import ACQUISITIONS, Learner, active_learning
from layoutrepro.pages.archive import classify
from layoutrepro.pages.data.labels import read_labels
from layoutrepro.pages.labelling import label_pages
from layoutrepro.pages.reflections import LABELS
from layoutrepro.pages.synthetic import collection
from layoutrepro.pages.teaching import train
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


@pytest.fixture
def scans(tmp_path):
    "A PDF and a TIFF of three pages each, a spread and a broken file; and each page's shape."
    pages = list(collection("clean", 8, purpose="example"))
    images = [Image.fromarray(page.image).resize((700, 1000), Image.BOX) for page in pages]
    (tmp_path / "scans").mkdir()
    for name, (first, *others) in {"=a.pdf": images[:3], "b.tif": images[3:6]}.items():
        first.save(tmp_path / "scans" / name, save_all=True, append_images=others)
    Image.fromarray(np.hstack(images[6:])).save(tmp_path / "scans" / "c.png")
    (tmp_path / "scans" / "<b>broken.png").touch()
    names = [(name, page, "") for name in ("=a.pdf", "b.tif") for page in (1, 2, 3)] + [
        ("c.png", 0, "left"),
        ("c.png", 0, "right"),
    ]
    return tmp_path / "scans", dict(zip(names, (page.shape for page in pages)))


def showing(widget):
    file, page, side = widget.session.current
    return Path(file).name, page, side


def test_from_the_widget_to_train_to_classify(scans, tmp_path):
    folder, shapes = scans
    widget = label_pages(folder, labels := folder / "labels.csv")
    while widget.session.current:
        widget.buttons[shapes[showing(widget)]].click()
    assert (
        "8 labelled" in widget.status.value
        and "0 left" in widget.status.value
        and "&lt;b&gt;broken" in widget.status.value
    )
    assert {
        (row.file.name, row.page, row.side): row.shape for row in read_labels(labels).itertuples()
    } == shapes
    assert "\n=" not in labels.read_text(encoding="utf-8")

    train(labels, model := tmp_path / "model", steps=3)
    classify(folder, out := tmp_path / "pages.csv", model)
    assert [row["shape"] for row in rows(out) if row["label"]] == list(shapes.values())


def test_undo_takes_back_one_answer_and_a_double_click_gives_one(scans):
    (labels := scans[0] / "labels.csv").write_text("File;Label\nb.tif;O\n")
    widget, shown = label_pages(scans[0], labels), []
    assert widget.buttons["Undo"].disabled
    for title in ("C", "Skip", "L_flipped"):
        shown.append(showing(widget))
        (clicked := widget.buttons[title]).click()
    clicked.click()
    assert read_labels(labels)["shape"].tolist() == ["O", "C", "L_flipped"] and "b.tif" not in str(shown)
    for left in (["O", "C"], ["O", "C"], ["O"]):
        widget.key_box.value = "u"
        assert showing(widget) == shown.pop() and read_labels(labels)["shape"].tolist() == left


def test_two_widgets_share_a_file(scans):
    labels = scans[0] / "labels.csv"
    one, other = (label_pages(scans[0], labels, "random") for _ in range(2))
    assert showing(one) == showing(other)
    one.buttons["C"].click()
    other.buttons["O"].click()
    assert "Not saved" in other.status.value and showing(one) == showing(other)
    other.buttons["U"].click()
    one.buttons["Undo"].click()
    assert read_labels(labels).label.tolist() == ["U"]


def test_a_file_that_has_moved_is_not_labelled(scans):
    widget = label_pages(scans[0], labels := scans[0] / "labels.csv")
    widget.buttons["C"].click()
    before, moved = labels.read_bytes(), Path(widget.session.current.file)
    moved.rename(scans[0].parent / "elsewhere")
    widget.buttons["O"].click()
    assert (
        "moved or deleted" in widget.status.value
        and labels.read_bytes() == before
        and showing(widget)[0] != moved.name
    )
    assert label_pages(scans[0], labels).session.current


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

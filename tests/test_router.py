"The shipped router, and models trained on a user's pages."

import json
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from layoutrepro.core.errors import UserError
from layoutrepro.core.io import RECOGNISER, SHIPPED, model_settings
from layoutrepro.pages.archive import classify
from layoutrepro.pages.data.labelled import held_out, read_labelled_pages
from layoutrepro.pages.data.labels import read_real_pages
from layoutrepro.pages.generator.scanning import archive_pages
from layoutrepro.pages.reflections import FLIPS, class_of, flip_image, flip_shape
from layoutrepro.pages.router.model import route_of
from layoutrepro.pages.routing import load_page_model, route, save_page_model
from layoutrepro.pages.teaching import train
from layoutrepro.pages.training import TOY
from layoutrepro.tables.recogniser.model import load_recogniser, save_recogniser


@pytest.fixture(scope="module")
def pages():
    return list(islice(archive_pages(1, "test"), 60))


def test_the_shipped_weights_are_small():
    assert [file.stat().st_size < 5e6 for file in SHIPPED.iterdir()] == [True, True]


def test_the_router_is_right_on_new_generated_pages(pages):
    assert np.mean([route(page.image).label == class_of(page.shape) for page in pages]) > 0.9


def test_flipping_a_page_flips_its_shape(pages):
    mirrored = [np.hstack([p.image[:, :112], p.image[:, 111::-1]]) for p in pages[:10]]
    noise = np.random.default_rng(0).integers(256, size=(3, 224, 224), dtype=np.uint8)
    for small in (
        *(page.image for page in pages[:20]),
        *mirrored,
        *noise,
        np.zeros((224, 224), np.uint8),
    ):
        shape = route(small).shape
        assert [route(flip_image(small, flip)).shape for flip in FLIPS] == [
            flip_shape(shape, f) for f in FLIPS
        ]


def test_the_router_on_real_print(real_data):
    printed = read_real_pages(real_data).query("kind != 'manuscript'")
    labels, _, confidence = map(np.array, zip(*map(route, printed.file)))
    right, sure = labels == printed.label, confidence >= 0.9
    assert right.mean() >= 0.96 and sure.mean() >= 0.7 and right[sure].mean() >= 0.97


@pytest.fixture
def labelled(tmp_path, pages):
    "Two classes of a user's own, in four books."
    for n, page in enumerate(pages[:16]):
        file = tmp_path / "labelled" / ("Negative", "print")[n % 2] / f"book {n // 4}" / f"{n}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(page.image if n % 2 else page.image // 16 * 16 ^ 255).save(file)
    return tmp_path / "labelled"


@pytest.mark.parametrize("method", ["router", TOY], ids=["router", "paper"])
def test_a_trained_model_is_one_file_that_classify_uses(labelled, tmp_path, method, capsys):
    train(labelled, model := tmp_path / "model", method, steps=3)
    assert "4 pages, in 1 of the 4 books" in capsys.readouterr().out
    assert load_page_model(model).classes == ["Negative", "print"]
    found = classify(labelled, tmp_path / "pages.csv", model)
    assert found.labels.total() == 16 and set(found.labels) <= {"Negative", "print"}


def test_a_sheet_gives_what_the_folders_do(labelled, tmp_path):
    files = sorted(labelled.rglob("*.png"))
    lines = [
        f"{f.parent.name};{f.relative_to(tmp_path)};{f.parts[-3].upper() if n % 2 else f.parts[-3]}"
        for n, f in enumerate(files)
    ]
    (sheet := tmp_path / "my.csv").write_text(
        "\ufeffMy pages\n\nBook;Path;Class\n" + "\n;;\n".join(lines), "utf-8"
    )
    one, other = read_labelled_pages(sheet), read_labelled_pages(labelled)
    assert one[1:] == other[1:] and np.array_equal(one.thumbnails, other.thumbnails)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a.pdf,noen,1", "line 6: Unknown label 'noen'"),
        ("a.pdf,,1", "label is empty"),
        ("a.pdf,C,p. 2", "from 1 to 5"),
    ],
)
def test_a_slip_in_a_sheet_is_refused(tmp_path, pages, row, message):
    first, *others = (Image.fromarray(page.image) for page in pages[:5])
    first.save(tmp_path / "a.pdf", save_all=True, append_images=others)
    (sheet := tmp_path / "labels.csv").write_text(
        "file,label,page\n" + "".join(f"a.pdf,C,{n}\n" for n in (2, 3, 4, 5)) + row
    )
    with pytest.raises(UserError, match=message):
        read_labelled_pages(sheet)


@pytest.mark.parametrize("seed", range(5))
def test_no_book_is_on_both_sides(labelled, seed):
    pages = read_labelled_pages(labelled)
    test = held_out(pages, seed)
    assert test.sum() == 4 and not set(pages.only(test).books) & set(pages.only(~test).books)


def test_bad_labelled_pages_are_named_and_nothing_is_written(labelled, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="not a page model"):
        train(labelled, notes)
    (labelled / "print" / "copy.png").write_bytes(next(labelled.glob("Negative/*/*.png")).read_bytes())
    with pytest.raises(UserError, match="same page, with different labels"):
        train(labelled, tmp_path / "model")
    (labelled / "print" / "copy.png").write_bytes(b"")
    with pytest.raises(UserError, match="copy.png: the file is empty"):
        train(labelled, tmp_path / "model")
    (labelled / "print" / "copy.png").rename(labelled / "print" / "photo.heic")
    with pytest.raises(UserError, match="not in a format that we read: 1 .heic"):
        train(labelled, tmp_path / "model")
    with pytest.raises(UserError, match="Cannot write"):
        train("not read yet", notes / "model")
    assert notes.read_text() == "mine" and not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("header", "message"),
    [({"format": 2}, "Upgrade"), ({"kind": "table recogniser"}, "not a page router"), ({}, "damaged")],
)
def test_a_wrong_model_file_is_refused(tmp_path, header, message):
    metadata = {"layoutrepro": json.dumps({"format": 1, "kind": "page router"} | header)}
    save_file({"head": np.zeros(1)}, tmp_path / "model", metadata)
    with pytest.raises(UserError, match=message):
        load_page_model(tmp_path / "model")


def test_the_shipped_recogniser_is_saved_as_it_was_read(tmp_path):
    save_recogniser(
        load_recogniser(),
        file := tmp_path / "again",
        model_settings(RECOGNISER, ["table recogniser"])["trained_on"],
    )
    assert file.read_bytes() == RECOGNISER.read_bytes()


def test_a_router_from_the_first_release_takes_each_scan_as_it_is_stored(pages, tmp_path):
    router = load_page_model()
    released = {
        name: w
        for name, w in router.weights.items()
        if name.startswith(("filters", "biases", "head", "offsets"))
    }
    save_page_model(
        replace(router, weights=released), file := tmp_path / "model", "the tensors that 0.1.0 stored"
    )
    for small in (pages[0].image, ~pages[0].image, pages[0].image.T):
        assert route(small, file) == route_of(router.probabilities(small), router.classes)

"A person's correction is never lost while the pixels are the same."

import csv
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from archives import EXPECTED, answers, rows
from PIL import Image, ImageOps

from layoutrepro.core.errors import UserError
from layoutrepro.pages.archive import classify
from layoutrepro.pages.batch.corrections import is_same_page, signature
from layoutrepro.pages.batch.resume import ResumeState
from layoutrepro.pages.batch.sheet import fingerprint
from layoutrepro.pages.images import thumbnail
from layoutrepro.pages.routing import load_page_model, save_page_model
from layoutrepro.pages.synthetic import collection, page_of, random_book
from layoutrepro.pages.teaching import train

CORRECTED = [("a.jpg", 1, "O"), ("b.pdf", 1, "L"), ("b.pdf", 2, "U"), ("b.pdf", 3, "L_mirror")]


def save(table, separator=",", **options):
    with Path("pages.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(table[0]), delimiter=separator, **options)
        writer.writeheader()
        writer.writerows(table)


@pytest.fixture
def corrected(folder):
    "Two labels corrected, and a remark in a column of the person's own."
    classify(folder)
    table = [row | {"mine": ""} for row in rows()]
    table[0]["label"], table[2]["label"], table[3]["mine"] = "o", "U", "torn; see\nthe card"
    save(table)
    return folder


def assert_corrected(separator=","):
    table = sorted(rows(separator=separator), key=lambda row: (row["path"], row["page"]))
    assert sorted(answers(separator=separator)) == CORRECTED
    assert [(row["checked"], row["guess"]) for row in table[:2]] == [("yes", "L"), ("", "L")]
    assert table[3]["mine"] == "torn; see\nthe card" and not Path("pages.csv.earlier").exists()


def other_model():
    "A router that calls every page C."
    router = load_page_model()
    save_page_model(
        replace(router, weights=router.weights | {"offsets": 200 * np.eye(13)[0]}, reflect=False),
        Path("other"),
        "a test",
    )
    return "other"


def copy_with_new_dates(folder):
    shutil.copytree(folder, "copy", copy_function=shutil.copyfile)
    shutil.rmtree(folder)
    return Path("copy").rename(folder)


def with_new_metadata(folder):
    (file := folder / "a.jpg").write_bytes(
        file.read_bytes().replace(b"\xff\xdb", b"\xff\xfe\x00\x04hi\xff\xdb", 1)
    )


CHANGES = {
    "nothing": lambda folder: None,
    "chmod": lambda folder: (folder / "a.jpg").chmod(0o600),
    "new dates": copy_with_new_dates,
    "new metadata": with_new_metadata,
    "renamed folder": lambda folder: folder.rename("shelf 4"),
    "lost state": lambda folder: Path("pages.csv.state").unlink(),
    "renamed folder and lost state": lambda folder: (
        Path("pages.csv.state").unlink() or folder.rename("shelf 4")
    ),
    "named another way": lambda folder: folder.absolute(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_corrections_outlive(corrected, change):
    scans = CHANGES[change](corrected) or corrected
    for _ in range(2):
        assert classify(scans).checked == 2
        assert_corrected()
    assert all(Path(row["path"]).exists() for row in rows())


def test_another_model_changes_only_what_no_one_checked(corrected):
    classify(corrected, model=other_model())
    assert [label for *_, label in answers()] == ["O", "C", "U", "C"] and {
        row["guess"] for row in rows()
    } == {"C"}
    classify(corrected / "a.jpg")
    assert [row["note"] for row in rows()] == ["", "stale", "", "stale"]
    classify(corrected)
    assert_corrected()


def test_an_offline_folder_keeps_its_rows(corrected, page):
    corrected.rename("elsewhere")
    corrected.mkdir()
    page.rotate(180).save("c.jpg")
    assert classify("c.jpg").noted == {"missing": 4} and answers() == [*CORRECTED, ("c.jpg", 1, "Y")]
    Path("elsewhere").replace(corrected)
    Path("c.jpg").unlink()
    assert not classify(corrected).noted
    assert_corrected()


@pytest.mark.parametrize("absolute", [False, True])
def test_a_copied_project_has_each_row_once(folder, tmp_path, tmp_path_factory, monkeypatch, absolute):
    classify(folder.absolute() if absolute else folder)
    Path("pages.csv").write_text(Path("pages.csv").read_text().replace(",L,L,", ",O,L,", 1))
    monkeypatch.chdir(copy := shutil.copytree(tmp_path, tmp_path_factory.mktemp("copies") / "project"))
    classify(folder.absolute() if absolute else folder)
    assert answers() == [("a.jpg", 1, "O"), *EXPECTED[1:]]
    assert all(Path(row["path"]).resolve().is_relative_to(copy) for row in rows())


def test_a_correction_goes_with_its_pixels_and_comes_back_with_them(corrected, page):
    original = (corrected / "a.jpg").read_bytes()
    page.rotate(180).save(corrected / "a.jpg")
    assert "pages.csv.earlier" in str(classify(corrected)) and answers()[0] == ("a.jpg", 1, "Y")
    assert answers("pages.csv.earlier") == [("a.jpg", 1, "O")]
    (corrected / "a.jpg").write_bytes(b"")
    assert classify(corrected).errors == 1
    (corrected / "a.jpg").write_bytes(original)
    classify(corrected)
    assert answers() == CORRECTED


def test_a_checked_page_that_is_deleted_or_damaged_keeps_its_row(corrected):
    (corrected / "b.pdf").unlink()
    (corrected / "a.jpg").write_bytes(b"")
    classify(corrected)
    assert [(row["label"], row["note"]) for row in rows()] == [
        ("O", "unreadable"),
        ("U", "missing"),
        ("L_mirror", "missing"),
    ]


@pytest.mark.parametrize("separator", ";\t")
def test_the_file_resumes_as_a_spreadsheet_saves_it(corrected, separator):
    table = [
        dict(reversed(row.items())) | {"confidence": row["confidence"].replace(".", ",")} for row in rows()
    ]
    save(table[::-1], separator, quoting=csv.QUOTE_ALL)
    assert classify(corrected).kept == 4 and answers(separator=separator) == CORRECTED[::-1]
    assert_corrected(separator)


@pytest.mark.parametrize("ending", ["\n", ""])
def test_a_shortened_row_is_a_correction(folder, ending):
    classify(folder)
    header, _, *others = Path("pages.csv").read_text().splitlines()
    Path("pages.csv").write_text("\n".join([header, *others, "scans/a.jpg,1,O"]) + ending)
    classify(folder, model=other_model())
    assert answers()[-1] == ("a.jpg", 1, "O") and len(rows()) == 4


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b",U,", b",U_fliped,", "line 4 has the unknown label 'U_fliped'. Did you mean 'U_flipped'"),
        (b",U,", b",X,", "unknown label 'X'"),
        (b",U,", b',"U,', "stray quote"),
        (b"b.pdf,2", b"b.pdf,two", "line 4 has no path or page"),
        (b"b.pdf,2", b"a.jpg,1", "lines 2 and 4 correct one page differently"),
        (b"1,L,L,", b"1,L,O,", "line 3 the label and the shape disagree"),
        (b"path,page", b"scans/c.jpg,1,O\r\npath,page", "above the header"),
        (b"torn", b"d\xe9chir\xe9", "UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_safely_is_left_alone(corrected, old, new, message):
    Path("pages.csv").write_bytes(damaged := Path("pages.csv").read_bytes().replace(old, new))
    with pytest.raises(UserError, match=message):
        classify(corrected)
    assert Path("pages.csv").read_bytes() == damaged


def test_a_save_during_a_run_is_not_overwritten(folder, monkeypatch):
    classify(folder / "a.jpg")
    saved, add = Path("pages.csv").read_bytes().replace(b",L,L,", b",O,L,"), ResumeState.add
    with monkeypatch.context() as patched, pytest.raises(UserError, match="saved by another program"):
        patched.setattr(ResumeState, "add", lambda *call: Path("pages.csv").write_bytes(saved) and add(*call))
        classify(folder)
    assert Path("pages.csv").read_bytes() == saved
    classify(folder)
    assert answers()[0] == ("a.jpg", 1, "O") and len(rows()) == 4


def test_a_correction_follows_a_conversion_and_a_copy_under_a_new_name(corrected):
    Image.open(corrected / "a.jpg").save(corrected / "a.tif")
    (corrected / "a.jpg").unlink()
    shutil.copy(corrected / "b.pdf", corrected / "c.pdf")
    classify(corrected)
    assert {("a.tif", 1, "O"), *CORRECTED[1:], ("c.pdf", 2, "U")} < set(answers()) and len(rows()) == 7


def test_identical_pages_keep_their_own_rows_through_a_rename(folder):
    for name in ("one", "two"):
        shutil.copytree(folder, Path("top", name), ignore=shutil.ignore_patterns("*.pdf"))
    classify("top")
    save([row | {"label": label} for row, label in zip(rows(), "OU")])
    Path("top/two").rename("top/three")
    classify("top")
    classify(Path("top").rename("moved"))
    assert [(row["path"], row["label"]) for row in rows()] == [
        ("moved/one/a.jpg", "O"),
        ("moved/three/a.jpg", "U"),
    ]


def test_a_last_row_with_no_label_and_no_line_end_keeps_its_notes(corrected):
    save([*rows()[:3], rows()[3] | {"label": ""}])
    Path("pages.csv").write_bytes(Path("pages.csv").read_bytes().rstrip())
    classify(corrected)
    assert_corrected()


def test_every_worked_page_of_a_damaged_book_is_noted(corrected):
    (corrected / "b.pdf").write_text("junk")
    classify(corrected)
    assert [(row["label"], row["note"]) for row in rows()] == [
        ("O", ""),
        ("", ""),
        ("U", "unreadable"),
        ("L_mirror", "unreadable"),
    ]


def test_train_refuses_a_page_that_has_changed(corrected, page):
    page.rotate(180).save(corrected / "a.jpg")
    with pytest.raises(UserError, match="a.jpg has changed"):
        train("pages.csv", "model", steps=1)


def test_each_side_of_a_spread_is_corrected_apart(folder, page):
    Image.fromarray(np.hstack([page, ImageOps.mirror(page)])).save("spread.png")
    classify("spread.png")
    Path("pages.csv").write_text(Path("pages.csv").read_text().replace(",L_mirror,L_mirror,", ",O,L_mirror,"))
    router = load_page_model()
    save_page_model(
        replace(router, weights={k: v for k, v in router.weights.items() if k != "scenes"}),
        Path("whole"),
        "a test",
    )
    for model in (None, "whole", None):
        classify("spread.png", model=model)
        assert [(row["side"], row["label"]) for row in rows()] == [("left", "L"), ("right", "O")]


@pytest.mark.parametrize("with_state", [True, False])
def test_a_file_from_the_first_release_upgrades_with_its_corrections(folder, with_state):
    lines = [
        "scans/a.jpg,1,O,L,0.999,torn,x",
        "scans/b.pdf,1,L,L,0.950,",
        "scans/b.pdf,2,U,U,0.980,",
        "scans/b.pdf,3,,,,damaged",
    ]
    Path("pages.csv").write_text(
        "\r\n".join(["path,page,label,shape,confidence,error", *lines, ""]), newline=""
    )
    if with_state:
        with closing(sqlite3.connect("pages.csv.state")) as state, state:
            state.execute(
                "CREATE TABLE scans (path BLOB PRIMARY KEY, shown TEXT UNIQUE, stamp, model, pages)"
            )
            for name, pages in (("scans/a.jpg", 1), ("scans/b.pdf", 3)):
                state.execute(
                    "INSERT INTO scans VALUES (?, ?, ?, 'old', ?)",
                    (bytes(Path(name).resolve()), name, fingerprint(name), pages),
                )
    for _ in range(2):
        classify(folder, model=other_model())
        found = [(row["label"], row["checked"], row["note"]) for row in rows()]
        assert found == [
            ("O", "yes", "torn"),
            ("C", "", ""),
            ("U", "", "disputed"),
            ("C", "", ""),
        ] and rows()[0][None] == ["x"]


def test_train_measures_accuracy_on_checked_pages_only(folder, capsys):
    for n, page in enumerate(collection("clean", 12, purpose="example")):
        Image.fromarray(page.image).save(folder / f"{n}.png")
    classify(folder)
    assert np.isnan(train("pages.csv", "model", steps=2).value) and "%" not in capsys.readouterr().out
    save(
        [
            row | {"label": "O" if row["label"] == "C" else "C"} if n < 6 else row
            for n, row in enumerate(rows())
        ]
    )
    assert train("pages.csv", "model", steps=2).value == 0 and "6 are checked" in capsys.readouterr().out


def test_different_pages_on_one_dark_bed_are_not_taken_for_each_other():
    book = random_book("clean", rng := np.random.default_rng(0))
    pages = (page_of(book, "C", rng).image for _ in range(20))
    signatures = [
        signature(thumbnail(np.pad(page, [(0, size) for size in page.shape], constant_values=10)))
        for page in pages
    ]
    assert not any(is_same_page(*pair) for pair in combinations(signatures, 2))


def test_a_correction_follows_a_page_that_is_converted_and_renamed_at_once(corrected):
    Image.open(corrected / "a.jpg").resize((1001, 1403)).save(corrected / "folio 1.tif")
    (corrected / "a.jpg").unlink()
    classify(corrected)
    assert answers() == [("folio 1.tif", 1, "O"), *CORRECTED[1:]]


def test_a_correction_that_was_taken_back_stays_so(corrected, page):
    original = (file := corrected / "a.jpg").read_bytes()
    page.rotate(180).save(file)
    classify(corrected)
    file.write_bytes(original)
    classify(corrected)
    save([rows()[0] | {"label": ""}, *rows()[1:]])
    classify(corrected)
    file.rename(corrected / "z.jpg")
    classify(corrected)
    assert ("z.jpg", 1, "L") in answers()


def test_a_folder_renamed_in_a_copied_project(corrected, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path_factory.mktemp("copies") / "project"))
    classify(corrected.rename("shelf 4"))
    assert_corrected()


def test_deleting_columns_checks_nothing(corrected):
    save([{name: row[name] for name in ("path", "page", "label", "confidence")} for row in rows()])
    assert classify(corrected).checked == 0 and answers() == CORRECTED


def test_the_first_releases_corrections_outlive_renaming_and_splitting(folder, page):
    Image.fromarray(np.hstack([page, ImageOps.mirror(page)])).save("c.png")
    lines = ["scans/a.jpg,1,O,L,0.999,", "scans/b.pdf,1,U,U,0.950,", "c.png,1,O,O,0.950,"]
    Path("pages.csv").write_text("\n".join(["path,page,label,shape,confidence,error", *lines, ""]))
    with closing(sqlite3.connect("pages.csv.state")) as state, state:
        state.execute("CREATE TABLE scans (path BLOB PRIMARY KEY, shown TEXT UNIQUE, stamp, model, pages)")
        for file in folder.iterdir():
            state.execute(
                "INSERT INTO scans VALUES (?, ?, ?, 'old', 1)",
                (bytes(file.resolve()), str(file), fingerprint(file)),
            )
    classify([folder.rename("shelf"), "c.png"])
    Path("shelf/b.pdf").rename("shelf/book.pdf")
    classify("shelf")
    assert {("a.jpg", 1, "O"), ("book.pdf", 1, "U"), ("c.png", 1, "L_mirror")} < set(answers()) and len(
        rows()
    ) == 6
    assert [row["note"] for row in rows() if row["side"]] == ["was O as one page"] * 2

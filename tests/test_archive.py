"Sorting an archive: files as they really come, resuming, and workers that die."

import csv
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from conftest import run, still_running
from distributed import Client, LocalCluster
from PIL import Image, ImageOps

from layoutrepro.core.errors import UserError
from layoutrepro.core.io import PAGE_MODELS, ROUTER, model_digest
from layoutrepro.core.parallel import local_workers
from layoutrepro.pages.archive import classify
from layoutrepro.pages.batch.resume import open_resume_state
from layoutrepro.pages.batch.workers import Row, Task, rows_of
from layoutrepro.pages.images import open_scan, read_scan, thumbnail
from layoutrepro.pages.masking import separator_mask
from layoutrepro.pages.routing import load_page_model, route, save_page_model
from layoutrepro.pages.synthetic import page_of, random_book


@pytest.fixture
def page():
    rng = np.random.default_rng(0)
    return Image.fromarray(page_of(random_book("clean", rng), "L", rng).image).resize((640, 896), Image.BOX)


@pytest.fixture
def folder(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    (folder := Path("scans")).mkdir()
    page.save(folder / "a.jpg")
    page.save(folder / "b.pdf", save_all=True, append_images=[ImageOps.mirror(page)] * 2)
    return folder


def rows(out="pages.csv"):
    with Path(out).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def answers(out="pages.csv"):
    return [(Path(row["path"]).name, int(row["page"]), row["label"]) for row in rows(out)]


EXPECTED = [("a.jpg", 1, "L"), ("b.pdf", 1, "L"), ("b.pdf", 2, "L_mirror"), ("b.pdf", 3, "L_mirror")]


def test_every_form_of_a_page_gets_its_label_and_every_broken_file_a_cause(page, tmp_path):
    (top := tmp_path / "scans").mkdir()
    grey, large = np.asarray(page), page.resize((3 * page.width + 1, 3 * page.height + 1))
    for name in ("a.PNG", "=1+1, b.jpeg", "דף;=1.webp", "c.jp2", "d.tif", "e.pdf"):
        page.save(top / name)
    large.save(top / "large.jp2", quality_layers=[40])
    large.save(top / "few levels.jp2", quality_layers=[40], num_resolutions=2)
    page.save(top / "a png.jpg", "PNG")
    page.convert("CMYK").save(top / "cmyk.pdf")
    page.convert("1", dither=Image.Dither.NONE).save(top / "fax.pdf")
    Image.fromarray(grey.astype(np.uint16) * 257).save(top / "deep.tif")
    Image.merge("LA", [Image.new("L", page.size), ImageOps.invert(page)]).save(top / "clear.png")
    (exif := Image.Exif())[0x0112] = 6
    for ending in ("jpg", "tif"):
        large.rotate(90, expand=True).save(top / f"turned.{ending}", exif=exif)
    readable = {file.name for file in top.iterdir()}

    whole = (top / "=1+1, b.jpeg").read_bytes()
    broken = {
        "empty.jpg": b"",
        "half.jpg": whole[: len(whole) // 2],
        "page.tif": b"<html>",
        "cut.pdf": b"%PDF-1.4",
    }
    for name, content in (broken | dict.fromkeys(["Thumbs.db", "._a.jpg", "a.xml"], b"x")).items():
        (top / name).write_bytes(content)
    (top / "loop").symlink_to(tmp_path)

    done = run("layoutrepro", "classify", *sorted(os.listdir(top)), "--out", "../pages.csv", cwd=top)  # noqa: PTH208
    found = rows(tmp_path / "pages.csv")
    assert done.returncode == 1 and f"{len(readable)}  L\n" in done.stdout and "4  errors" in done.stdout
    assert {Path(r["path"]).name for r in found if r["label"] == "L"} == readable
    assert {Path(r["path"]).name for r in found if r["error"] and not r["label"]} == set(broken)
    assert not [row for row in found if row["path"].startswith("=")]


def test_a_pyramid_is_one_page_and_a_cut_tiff_says_so(page, tmp_path):
    small = page.reduce(2).resize((450, round(450 * page.height / page.width)))
    small.encoderinfo = {"tiffinfo": {254: 1}}
    page.save(file := tmp_path / "a.tif", save_all=True, append_images=[small, page], compression="tiff_lzw")
    with open_scan(file) as readers:
        assert [read().shape[1] for read in readers] == [450, page.width]
    file.write_bytes(file.read_bytes()[:-2000])
    with open_scan(file) as readers, pytest.raises(UserError, match="cannot be decoded"):
        readers[1]()


def test_a_pdf_is_read_as_a_viewer_shows_it(page, tmp_path):
    import pypdfium2

    page.rotate(90, expand=True).save(tmp_path / "side.pdf")
    with pypdfium2.PdfDocument(tmp_path / "side.pdf") as pdf:
        pdf[0].set_rotation(90)
        pdf.save(tmp_path / "turned.pdf")
    ImageOps.invert(page).save(tmp_path / "negative.pdf")
    plain = (tmp_path / "negative.pdf").read_bytes()
    (tmp_path / "inverted.pdf").write_bytes(plain.replace(b"/Type /XObject", b"/Decode [1 0] "))
    for name in ("turned.pdf", "inverted.pdf"):
        with open_scan(tmp_path / name) as [read]:
            assert (
                np.corrcoef([thumbnail(thumbnail(image), 28).ravel() for image in (read(), page)])[0, 1]
                > 0.95
            )


def test_a_page_past_the_limit_is_refused_from_its_header(page, tmp_path):
    page.save(file := tmp_path / "huge.jpg")
    size = page.height.to_bytes(2) + page.width.to_bytes(2)
    file.write_bytes(file.read_bytes().replace(size, (25_000).to_bytes(2) * 2, 1))
    with pytest.raises(UserError, match="600,000,000 pixels"):
        route(file)


def test_a_run_resumes_from_any_byte(folder):
    classify(folder)
    assert answers() == EXPECTED
    whole = Path("pages.csv").read_bytes()
    for cut in range(whole.index(b"\n") + 1, len(whole), 11):
        Path("pages.csv").write_bytes(whole[:cut])
        classify(folder)
        assert sorted(Path("pages.csv").read_bytes().splitlines()) == sorted(whole.splitlines())


def test_only_what_changed_is_done_again(folder, page):
    classify(folder)
    assert classify([folder.absolute(), folder / "a.jpg"]).kept == 4 and answers() == EXPECTED
    ImageOps.mirror(page).save(folder / "a.jpg")
    assert classify(folder).kept == 3 and answers() == [*EXPECTED[1:], ("a.jpg", 1, "L_mirror")]
    (folder / "a.jpg").unlink()
    page.save("c.jpg")
    assert classify(folder).kept == 3 == classify("c.jpg").kept and len(rows()) == 4
    save_page_model(load_page_model(), Path("other"), "the same weights, in another file")
    assert classify(folder, model="other").kept == 0 and answers() == EXPECTED[1:]
    assert [name for name, *_ in answers("pages.csv.earlier")] == ["a.jpg"] * 2 + ["b.pdf"] * 3 + ["c.jpg"]


def test_corrections_outlive_a_move_of_the_whole_folder(folder, tmp_path, monkeypatch):
    (folder / "c.heic").touch()
    (first := tmp_path / "first").mkdir()
    folder.rename(first / folder)
    monkeypatch.chdir(first)
    assert "1 .heic" in str(classify(folder))
    Path("pages.csv").write_text(
        Path("pages.csv").read_text().replace("L,L,", "O,L,", 1).replace(",\n", ",torn,x\n", 1)
    )
    monkeypatch.chdir(first.rename(tmp_path / "second"))
    assert classify(folder).kept == 4 and answers() == [("a.jpg", 1, "O"), *EXPECTED[1:]]
    assert ",torn,x" in Path("pages.csv").read_text()


@pytest.mark.parametrize("option", ["out", "report", "books"])
def test_an_unrelated_file_is_not_overwritten(folder, option):
    Path("thesis").write_text(text := "path,page,label,shape,confidence,error,my notes\n")
    with pytest.raises(UserError, match="not as this command writes it"):
        classify(folder, **{option: "thesis"})
    assert Path("thesis").read_text() == text and sorted(os.listdir()) == ["scans", "thesis"]  # noqa: PTH208


def test_two_runs_cannot_share_a_file(folder):
    with open_resume_state(Path("pages.csv"), "a model"), pytest.raises(UserError, match="Another run"):
        classify(folder)


def test_lists_books_and_the_report(folder):
    Path("list.txt").write_text(
        '\ufeffscans/a.jpg \r\n\r\n"scans/b.pdf"\r\ngone.jpg', encoding="utf-8", newline=""
    )
    classify("list.txt", report="sheet.html", books="books.csv")
    assert answers() == [*EXPECTED, ("gone.jpg", 1, "")]
    books = [[row[key] for key in ("book", "pages", "errors", "commonest")] for row in rows("books.csv")]
    assert books == [["scans", "1", "0", "L"], ["scans/b.pdf", "3", "0", "L_mirror"], [".", "1", "1", ""]]
    assert Path("sheet.html").read_text(encoding="utf-8").count("<img") == 8


def test_a_page_that_kills_its_worker_costs_one_row():
    def work(job):
        if Task("7") in job:
            os._exit(1)
        return [Row(task.path, 1, "C") for task in job]

    with local_workers(2) as pool:
        found = sum(rows_of(pool, work, [[Task(str(n)), Task(str(n + 1))] for n in range(0, 12, 2)], 3), [])
    assert [row.path for row in found] == list(map(str, range(12)))
    assert [row.path for row in found if row.error] == ["7"]


@pytest.fixture
def long_run(folder):
    "Starts the command on many pages, and returns once it has written some."
    for n in range(1200):
        os.link(folder / "a.jpg", folder / f"{n:04}.jpg")

    def start(*options):
        command = [Path(sys.executable).parent / "layoutrepro", "classify", folder, *options]
        process = psutil.Popen(command, stdout=subprocess.DEVNULL)
        while not (Path("pages.csv").exists() and rows()):
            assert process.poll() is None
            time.sleep(0.01)
        return process

    yield start
    assert answers() == [(f"{n:04}.jpg", 1, "L") for n in range(1200)] + EXPECTED


def test_a_cluster_that_loses_a_worker_gives_the_local_rows(long_run, folder):
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        victim, _ = client.run(os.getpid).values()
        process = long_run("--scheduler", cluster.scheduler_address)
        os.kill(victim, signal.SIGKILL)
        assert len(rows()) < 1200 and process.wait(120) == 0
    classify(folder, "local.csv")
    assert rows() == rows("local.csv")


def test_every_function_reads_what_classify_does(folder, page):
    assert route(folder / "b.pdf").label == "L"
    assert (separator_mask(folder / "b.pdf") == separator_mask(page)).mean() > 0.97


def test_pillows_limit_is_left_alone_and_does_not_stop_us(page, tmp_path, monkeypatch):
    code = "from PIL import Image; n = Image.MAX_IMAGE_PIXELS; import layoutrepro.pages.routing; "
    code += "exit(n != Image.MAX_IMAGE_PIXELS)"
    assert run("python", "-c", code).returncode == 0
    page.resize((9, 9)).save(
        tmp_path / "a.tif", save_all=True, append_images=[page.copy()], compression="tiff_lzw"
    )
    page.save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with open_scan(tmp_path / "a.tif") as [_, second]:
        assert np.array_equal(second(), page) and np.array_equal(read_scan(tmp_path / "a.png"), page)
    assert Image.MAX_IMAGE_PIXELS == 1000


def test_a_hebrew_name_can_be_printed_to_a_western_pipe(folder):
    done = run(
        "layoutrepro",
        "classify",
        folder,
        "--out",
        "דפים.csv",
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert done.returncode == 0 and "\\u05d3" in done.stdout and answers("דפים.csv") == EXPECTED


def test_the_resume_state_of_the_first_release_still_holds(folder):
    scan, stat = (folder / "a.jpg").resolve(), (folder / "a.jpg").stat()
    Path("pages.csv").write_text("path,page,label,shape,confidence,error\nscans/a.jpg,1,O,L,0.999,\n")
    row = (
        bytes(scan),
        "scans/a.jpg",
        f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}",
        model_digest(ROUTER, PAGE_MODELS),
        1,
    )
    with closing(sqlite3.connect("pages.csv.state")) as state, state:
        state.execute("CREATE TABLE scans (path BLOB PRIMARY KEY, shown TEXT UNIQUE, stamp, model, pages)")
        state.execute("INSERT INTO scans VALUES (?, ?, ?, ?, ?)", row)
    assert classify(folder).kept == 1 and answers() == [("a.jpg", 1, "O"), *EXPECTED[1:]]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_worker_behind(long_run, folder, how):
    process = long_run()
    workers = process.children(recursive=True)
    process.send_signal(how)
    assert process.wait() and workers and not still_running(workers)
    assert 0 < classify(folder).kept < 1200

"Sorting an archive: its outputs, resuming, and workers that die."

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from archives import EXPECTED, answers, rows
from conftest import run, still_running
from distributed import Client, LocalCluster
from PIL import Image
from selectolax.lexbor import LexborHTMLParser

from layoutrepro.core.errors import UserError
from layoutrepro.core.parallel import local_workers
from layoutrepro.pages.archive import classify
from layoutrepro.pages.batch.resume import open_resume_state
from layoutrepro.pages.batch.workers import Answer, Task, answers_of


def test_a_run_resumes_from_any_byte(folder):
    classify(folder)
    assert answers() == EXPECTED
    whole = Path("pages.csv").read_bytes()
    for cut in range(whole.index(b"\n") + 1, len(whole), 11):
        Path("pages.csv").write_bytes(whole[:cut])
        classify(folder)
        assert sorted(Path("pages.csv").read_bytes().splitlines()) == sorted(whole.splitlines())


@pytest.mark.parametrize("option", ["out", "report", "books"])
def test_an_unrelated_file_is_not_overwritten(folder, option):
    Path("thesis").write_text(text := "path,page,label,my notes\n")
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
    assert Path("sheet.html").read_text(encoding="utf-8").count("<figure>") == 4


def test_a_page_that_kills_its_worker_costs_one_row():
    def work(job):
        if Task("7") in job:
            os._exit(1)
        return [Answer(task.path, 1) for task in job]

    with local_workers(2) as pool:
        found = sum(
            answers_of(pool, work, [[Task(str(n)), Task(str(n + 1))] for n in range(0, 12, 2)], 3), []
        )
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


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_worker_behind(long_run, folder, how):
    process = long_run()
    workers = process.children(recursive=True)
    process.send_signal(how)
    assert process.wait() and workers and not still_running(workers)
    assert 0 < classify(folder).kept < 1200


def test_the_report_names_every_unsure_page_first(folder, monkeypatch):
    monkeypatch.setattr("layoutrepro.pages.batch.report.PICTURED_UNSURE", 2)
    for n in range(5):
        Image.open(folder / "a.jpg").rotate(90, expand=True).save(folder / f"<i>{n}.png")
    classify(folder, report="report.html")
    report = LexborHTMLParser(Path("report.html").read_text(encoding="utf-8"))
    assert [name.text() for name in report.css("bdi")][:5] == [f"scans/<i>{n}.png" for n in range(5)]
    assert len(report.css("figure")) == 2 + 4 == len(report.css("img.tint")) and not report.css("script")

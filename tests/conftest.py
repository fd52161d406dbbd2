import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from distributed import LocalCluster
from hypothesis import settings
from PIL import Image, ImageOps

from layoutrepro.pages.reflections import label_of
from layoutrepro.pages.synthetic import collection, page_of, random_book

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def cases(name):
    return json.loads((Path(__file__).parent / "cases" / f"{name}.json").read_text(encoding="utf-8"))


def run(program, *arguments, **options):
    "Run one of this environment's programs."
    command = [Path(sys.executable).parent / program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def write_pubtables(folder):
    "Four tables of 2 × 2 words, with a header that spans both columns, in PubTables-1M's format."
    objects = [
        ("table row", 0, 0, 80, 20),
        ("table row", 0, 20, 80, 40),
        ("table column header", 0, 0, 80, 20),
    ]
    objects += [
        ("table column", 0, 0, 40, 40),
        ("table column", 40, 0, 80, 40),
        ("table spanning cell", 0, 0, 80, 20),
    ]
    edges = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    box = "<object><name>{}</name><bndbox>" + edges + "</bndbox></object>"
    words = [
        {"text": f"{r} {c}", "bbox": [40 * c + 5, 20 * r + 5, 40 * c + 30, 20 * r + 15]}
        for r in (0, 1, 5)
        for c in (0, 1)
    ]
    for name in ("train", "val", "words", "images"):
        (folder / name).mkdir(parents=True)
    for n, split in enumerate(["train", "train", "val", "val"]):
        (folder / split / f"PMC{n}_table_0.xml").write_text(
            f"<a>{''.join(box.format(*o) for o in objects)}</a>"
        )
        (folder / "words" / f"PMC{n}_table_0_words.json").write_text(json.dumps(words))
        Image.new("L", (80, 40), 255).save(folder / "images" / f"PMC{n}_table_0.jpg")


@pytest.fixture
def real_data():
    if not (folder := os.environ.get("LAYOUTREPRO_DATA")):
        pytest.skip("LAYOUTREPRO_DATA names no data folder")
    return Path(folder).resolve()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYOUTREPRO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write_toy_scans(folder, count=6):
    "A data folder's `pages`, with generated scans in the place of real ones."
    folder.mkdir(parents=True)
    lines = ["file,label,kind,book"]
    for n, page in enumerate(collection("varied", count, purpose="example")):
        Image.fromarray(page.image).save(folder / f"{n}.jpg")
        lines.append(
            f"{n}.jpg,{'none' if n == 1 else label_of(page.shape)},{'' if n else 'manuscript'},{page.book}"
        )
    (folder / "labels.csv").write_text("\n".join(lines))


@pytest.fixture(scope="module")
def dask():
    "The address of a cluster whose one worker is a daemonic process, as those of `dask worker` are."
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with LocalCluster(n_workers=1, memory_limit=0, **options) as cluster:
        yield cluster.scheduler_address


def still_running(processes):
    "Those of `processes` that have not ended after a generous wait. A zombie has ended."

    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    for _ in range(300):
        if not (processes := list(filter(is_running, processes))):
            break
        time.sleep(0.1)
    return processes


@pytest.fixture
def page():
    "A generated page whose shape is L."
    rng = np.random.default_rng(0)
    return Image.fromarray(page_of(random_book("clean", rng), "L", rng).image).resize((640, 896), Image.BOX)


@pytest.fixture
def folder(tmp_path, monkeypatch, page):
    "The folder `scans`, in a new current folder. It holds an image, and a PDF of three pages."
    monkeypatch.chdir(tmp_path)
    (folder := Path("scans")).mkdir()
    page.save(folder / "a.jpg")
    page.save(folder / "b.pdf", save_all=True, append_images=[ImageOps.mirror(page)] * 2)
    return folder

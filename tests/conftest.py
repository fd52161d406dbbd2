import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from PIL import Image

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

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def cases(name):
    return json.loads((Path(__file__).parent / "cases" / f"{name}.json").read_text(encoding="utf-8"))


def run(program, *arguments, **options):
    "Run one of this environment's programs."
    command = [Path(sys.executable).parent / program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.fixture
def real_data():
    if not (folder := os.environ.get("LAYOUTREPRO_DATA")):
        pytest.skip("LAYOUTREPRO_DATA names no data folder")
    return Path(folder).resolve()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYOUTREPRO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"

"The lessons. `nbdev_test` runs the solutions; here the blanks must fail, and kindly."

import os

import nbformat
import pytest
from conftest import run

from layoutrepro.workshop import setup
from layoutrepro.workshop.checks import NotYet
from layoutrepro.workshop.setup import learner_versions


@pytest.mark.parametrize("file", learner_versions(), ids=lambda file: file.stem)
def test_every_blank_fails_with_advice(file):
    notebook = nbformat.read(file, 4)
    assert notebook == learner_versions()[file], "run `make export`"
    code, namespace = [cell.source for cell in notebook.cells if cell.cell_type == "code"], {}
    exercises = [source for source in code if "checks.check_" in source]
    for source in code[: code.index(exercises[0])]:
        exec(source, namespace)
    assert len(exercises) == 5
    for source in exercises:
        with pytest.raises(NotYet, match="still blank"):
            exec(source, namespace)


def test_a_prepared_folder_works_offline_and_keeps_a_learners_work(tmp_path, monkeypatch):
    (weights := tmp_path / "hub" / ("c" * 40) / "model.safetensors").parent.mkdir(parents=True)
    weights.write_text("weights")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: str(weights))
    monkeypatch.setattr(setup, "IMPORT_CHECKS", {"a library": "import nothing_of_this_name"})
    (folder := tmp_path / "lessons").mkdir()
    (folder / "layout.ipynb").write_text("my answers")

    assert not setup.prepare_workshop(folder)
    assert (folder / "layout.ipynb").read_text() == "my answers" and (folder / "tables.ipynb").exists()
    code = (
        "from layoutrepro.workshop.setup import *; use_workshop_folder(); import huggingface_hub as hub; "
        "print(open(hub.hf_hub_download('timm/' + BACKBONE, 'model.safetensors')).read())"
    )
    assert (
        run("python", "-c", code, cwd=folder, env=os.environ | {"HF_HUB_OFFLINE": "1"}).stdout == "weights\n"
    )

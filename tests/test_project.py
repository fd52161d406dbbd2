"The repository's own rules."

import re
import shutil
from hashlib import sha256

import nbformat
import pandas as pd
import pytest
from conftest import run

from layoutrepro.core.io import COMMITTED_RESULTS, HOME, PACKAGE, SHIPPED
from layoutrepro.publish import all_notebooks
from layoutrepro.repro.ledger import pages_of_prose, read_claims, with_quotes
from layoutrepro.repro.runner import NOTEBOOKS
from layoutrepro.repro.study import stored_results


def modules(folder):
    return {file.relative_to(folder): file.read_text(encoding="utf-8") for file in folder.rglob("*.py")}


def broken_links(text, folder):
    return [link for link in re.findall(r"\]\((?!https?:)([^)#]+)", text) if not (folder / link).exists()]


def test_exports_are_in_sync(tmp_path):
    shutil.copytree(HOME / "nbs", tmp_path / "nbs")
    shutil.copy(HOME / "settings.ini", tmp_path)
    run("nbdev_export", cwd=tmp_path, check=True)
    assert modules(tmp_path / "layoutrepro") == modules(PACKAGE), "run `make export`"


@pytest.mark.parametrize("path", all_notebooks(), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_notebooks_are_fit_to_read_on_github(path):
    notebook, text = nbformat.read(path, 4), path.read_text(encoding="utf-8")
    assert (
        path.stat().st_size < 1_000_000
        and "widgets" not in notebook.metadata
        and 'widget-view+json":' not in text
    )
    assert (
        str(HOME) not in str([cell.get("outputs") for cell in notebook.cells]) and "site-packages" not in text
    )
    assert not broken_links(
        "".join(c.source for c in notebook.cells if c.cell_type == "markdown"), path.parent
    )
    tagged = [cell for cell in notebook.cells if cell.metadata.get("tags")]
    if path in NOTEBOOKS.values():
        [cell] = tagged
        assert cell.metadata.tags == ["parameters"] and cell.source.startswith('profile = "smoke"')
        assert "#| export" not in text
    else:
        assert not tagged


def test_the_docs_links_work():
    for page in pages_of_prose():
        assert not broken_links(page.read_text(encoding="utf-8"), page.parent), page


def test_the_index_lists_every_notebook():
    index = (HOME / "nbs" / "index.ipynb").read_text(encoding="utf-8")
    others = [path.relative_to(HOME / "nbs").as_posix() for path in all_notebooks() if path.stem != "index"]
    assert [name for name in others if f"({name})" not in index] == []


def test_the_docs_quote_the_committed_results():
    for page in pages_of_prose():
        assert with_quotes(text := page.read_text(encoding="utf-8")) == text, page


def test_the_committed_scores_are_those_of_the_shipped_weights():
    for name in ("router", "recogniser"):
        rows = stored_results(COMMITTED_RESULTS, f"{name}_scores")
        assert set(rows.weights) == {sha256((SHIPPED / f"{name}.safetensors").read_bytes()).hexdigest()[:12]}


def test_every_claim_is_measured():
    ledger = pd.read_csv(HOME / "data" / "ledger.csv")
    assert ledger.ours.notna().all()
    assert set(ledger.claim) == set(read_claims().index) and set(ledger.profile.dropna()) <= {"full", "paper"}


def test_the_halves_do_not_import_each_other():
    for file in PACKAGE.glob("*/[!_]*.py"):
        part = file.parent.name
        imported = {name.split(".")[1] for name in code_behind(f"layoutrepro.{part}.{file.stem}")}
        assert imported <= {part, "core"} or file.stem == "cli", file
        assert not re.search(r"(import|from) (nbdev|fastcore)", file.read_text(encoding="utf-8"))


def test_help_scoring_and_routing_do_not_import_torch():
    modules = ", ".join(
        f"layoutrepro.{m}" for m in ("core.cli", "tables.scoring", "pages.archive", "pages.routing")
    )
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert run("python", "-c", code).returncode == 0

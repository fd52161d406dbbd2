"The repository's own rules."

import ast
import re
import shutil
from collections import Counter
from hashlib import sha256
from importlib import import_module
from importlib.util import resolve_name

import nbformat
import pandas as pd
import pytest
from conftest import run

from layoutrepro.core.io import COMMITTED_RESULTS, HOME, PACKAGE, SHIPPED
from layoutrepro.publish import all_notebooks
from layoutrepro.repro.ledger import pages_of_prose, read_claims, with_quotes
from layoutrepro.repro.results import stored_result
from layoutrepro.repro.runner import NOTEBOOKS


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
        rows = stored_result(COMMITTED_RESULTS, f"{name}_scores")
        assert set(rows.weights) == {sha256((SHIPPED / f"{name}.safetensors").read_bytes()).hexdigest()[:12]}


def test_every_claim_is_measured():
    ledger = pd.read_csv(HOME / "data" / "ledger.csv")
    assert ledger.ours.notna().all()
    assert set(ledger.claim) == set(read_claims().index) and set(ledger.profile.dropna()) <= {"full", "paper"}


LAYERS = [  # from the bottom up, by the start of a module's name
    ["core"],
    [
        f"pages.{m}"
        for m in ("reflections", "images", "tiff", "pdf", "masking", "backbones", "training", "active")
    ]
    + [
        f"tables.{m}"
        for m in ("grid", "markup", "otsl", "documents", "conventions", "plotting", "teds", "position", "gap")
    ],
    [
        "pages.synthetic",
        "pages.generator",
        "pages.data",
        "tables.typesetting",
        "tables.pubtab",
        "tables.data",
    ],
    ["pages.router", "tables.pointer", "tables.recogniser"],
    [f"pages.{m}" for m in ("routing", "archive", "teaching", "labelling", "batch")]
    + ["tables.scoring", "tables.recognition"],
    ["repro"],
    ["experiments", "workshop"],
    ["cli", "publish"],
]
MODULES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts): file for file in PACKAGE.rglob("[!_]*.py")
}


def layer_of(module):
    [layer] = [number for number, starts in enumerate(LAYERS) if module.startswith(tuple(starts))]
    return layer


def imports_of(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            source = resolve_name(
                "." * node.level + (node.module or ""), f"layoutrepro.{module}".rpartition(".")[0]
            )
            yield from (source, *(f"{source}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("module", MODULES)
def test_a_module_imports_only_from_its_own_layer_and_those_below(module):
    imported = set(imports_of(module))
    ours = {name.removeprefix("layoutrepro.") for name in imported if name.startswith("layoutrepro.")} & set(
        MODULES
    )
    assert [name for name in ours if layer_of(name) > layer_of(module)] == []
    if (half := module.split(".")[0]) in ("pages", "tables"):
        assert {name.split(".")[0] for name in ours} <= {half, "core"}
    assert not {name.split(".")[0] for name in imported} & {"nbdev", "fastcore"}


def test_the_notebooks_mirror_the_package_and_no_folder_is_crowded():
    for path in (HOME / "nbs" / "lib").glob("**/[!.]*.ipynb"):
        module = ".".join(path.relative_to(HOME / "nbs" / "lib").with_suffix("").parts)
        assert ".ipynb_checkpoints" in path.parts or f'default_exp {module}"' in path.read_text(
            encoding="utf-8"
        )
    assert max(Counter(file.parent for file in MODULES.values()).values()) <= 16


def test_what_the_first_release_documented_can_still_be_imported():
    released = {
        "core.errors": "UserError",
        "tables.teds": "teds",
        "tables.position": "position_accuracy pointer_accuracy",
        "tables.gap": "gap_loss grid_positions",
        "tables.markup": "from_html to_html",
        "tables.otsl": "from_otsl to_otsl",
        "tables.pubtabnet": "read_json_lines",
        "tables.pubtables": "read_pubtables",
        "tables.recognition": "recognise",
        "tables.typesetting": "generated_table",
        "pages.routing": "route",
        "pages.archive": "classify",
        "pages.teaching": "train",
        "pages.labelling": "label_pages",
        "pages.active": "Learner active_learning",
        "pages.masking": "separator_mask",
        "pages.reflections": "LABELS flip_image flip_shape label_of with_reflections",
        "pages.synthetic": "collection",
        "pages.training": "Recipe fine_tune",
    }
    for module, names in released.items():
        assert set(names.split()) <= set(import_module(f"layoutrepro.{module}").__all__)


def test_help_scoring_and_routing_do_not_import_torch():
    modules = ", ".join(
        f"layoutrepro.{m}" for m in ("cli", "tables.scoring", "pages.archive", "pages.routing")
    )
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert run("python", "-c", code).returncode == 0


def test_recognising_imports_neither_torch_nor_numba():
    code = "import sys, layoutrepro.tables.recognition; sys.exit(bool({'torch', 'numba'} & {*sys.modules}))"
    assert run("python", "-c", code).returncode == 0

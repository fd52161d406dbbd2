"Fetching, from a local server that has GitHub's paths."

import json
import re
import shutil
import tarfile
import time
from email.utils import formatdate
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from threading import Thread
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image
from typer.testing import CliRunner

from layoutrepro.cli import app
from layoutrepro.core.download import download
from layoutrepro.core.errors import UserError
from layoutrepro.pages.data.download import REAL_PAGES, edited, fetch_pages
from layoutrepro.pages.data.labels import read_real_pages
from layoutrepro.tables.data.download import ENGINES, ICDAR, PUBTABLES, PUBTABNET, fetch_tables
from layoutrepro.tables.data.icdar import index_icdar
from layoutrepro.tables.markup import from_html
from layoutrepro.tables.pubtabnet import read_json_lines


def archive(*names, contents=None):
    with tarfile.open(fileobj=(data := BytesIO()), mode="w:gz") as made:
        for name, content in (dict.fromkeys(names, b"") | (contents or {})).items():
            member = tarfile.TarInfo(f"repo-commit/{name}")
            member.size = len(content)
            if "link" in name:
                member.type, member.linkname = tarfile.SYMTYPE, "../.."
            made.addfile(member, BytesIO(content))
    return data.getvalue()


def icdar_files():
    "A report with two words on its one page, of which the first is a table."
    figure = Figure((2, 1))
    figure.text(0.1, 0.5, "Dose"), figure.text(0.7, 0.1, "Note")
    figure.savefig(pdf := BytesIO(), format="pdf")
    box = '<bounding-box x1="14" y1="34" x2="44" y2="46"/>'
    cell = f'<cell start-row="0" start-col="0">{box}<content>Dose</content></cell>'
    xml = f'<document><table><region page="1">{cell}</region></table></document>'.encode()
    top = "src/icdar2013-dataset/competition-dataset"
    return {
        f"{top}-{name}{end}": content
        for name in ("eu/eu-001", "eu/eu-015", "us/us-001")
        for end, content in {".pdf": pdf.getvalue(), "-str.xml": xml}.items()
    }


def fetch(server, folder):
    "The command's exit status and output. It runs in this process, which knows the toy scans' checksums."
    result = CliRunner().invoke(app, ["fetch", str(folder), "--host", server.url])
    return result.exit_code, result.output


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    listed, scans = pd.read_csv(REAL_PAGES), {}
    for number, path in enumerate(listed.path.unique()):
        Image.linear_gradient("L").resize((40 + number, 1500)).save(png := BytesIO(), "PNG")
        scans[path] = png.getvalue()
    listed["sha256"] = [sha256(scans[path]).hexdigest() for path in listed.path]
    listed.to_csv(toy_list := tmp_path_factory.mktemp("list") / "real_pages.csv", index=False)
    monkeypatch.setattr("layoutrepro.pages.data.download.REAL_PAGES", toy_list)

    files = {f"/{r.repo}/raw/{r.commit}/{r.path}": scans[r.path] for r in listed.itertuples()}
    names = [
        "data_xml/train/PMC1_table_0.xml",
        "data_xml/val/PMC1_table_1.xml",
        "data_xml/val/PMC2_table_0.xml",
    ]
    names += [
        "data_ocr/val/PMC2_table_0_words.json",
        "images/val/link.jpg",
        "images/val/../../../../../out.jpg",
    ]
    files[PUBTABLES.archive_url("")] = archive(*(f"dataset/pubtables_mini_test/{name}" for name in names))
    files[PUBTABNET.archive_url("")] = archive("examples/a.png", "src/sample_gt.json", "src/metric.py")
    files[ICDAR.archive_url("")] = archive(contents=icdar_files())
    pages = (
        "ground-truth/markdown/prose.md",
        "prediction/one/markdown/prose.md",
        "prediction/one/markdown/a.md",
    )
    files[ENGINES.archive_url("")] = archive(*pages, contents={"ground-truth/markdown/a.md": b"<table>"})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(path := unquote(self.path))
            if self.server.busy:
                self.send_response(429)
                self.send_header("Retry-After", self.server.busy.pop())
                return self.end_headers()
            self.send_response(200 if path in files else 404)
            self.send_header("Content-Length", len(content := files.get(path, b"")))
            self.end_headers()
            self.wfile.write(content[:50] if path in self.server.cut else content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.files, served.asked, served.cut, served.busy = files, [], set(), []
        served.url = f"http://127.0.0.1:{served.server_port}"
        Thread(target=served.serve_forever, args=[0.01]).start()
        yield served
        served.shutdown()


def test_a_broken_download_is_the_only_one_repeated(server, tmp_path):
    server.cut = {path for path in server.files if path.endswith("teller1.jpg") or PUBTABNET.commit in path}
    status, said = fetch(server, tmp_path / "data")
    assert (
        status == 1 and said.count("Cannot download") == 2 and len(read_real_pages(tmp_path / "data")) == 148
    )
    assert "CDLA-Permissive-2.0" in said and re.search(
        r"108 scans and 4 repository archives, at least \d+ MB", said
    )

    broken, server.cut, server.asked = server.cut, set(), []
    assert fetch(server, tmp_path / "data")[0] == 0 and sorted(server.asked) == sorted(broken)
    assert {max(Image.open(file).size) for file in read_real_pages(tmp_path / "data").file[:3]} == {1400}
    icdar = tmp_path / "data" / "tables" / "icdar2013"
    assert json.loads((icdar / "tables.json").read_text())["eu-001_0_0"]["area"] == [12, 24, 46, 40]
    assert [table.contents for table in read_json_lines(icdar / "words.jsonl", boxes_only=True)] == [["Dose"]]
    others = {
        file.relative_to(tmp_path).as_posix() for file in tmp_path.rglob("*.*") if file.parent.name != "pages"
    }
    assert others == {
        "data/tables/pubtables/train/PMC1_table_0.xml",
        "data/tables/pubtables/val/PMC2_table_0.xml",
        "data/tables/pubtables/words/PMC2_table_0_words.json",
        "data/tables/pubtabnet/a.png",
        "data/tables/predictions/sample_gt.json",
        *(
            f"data/tables/icdar2013/{name}"
            for name in ("eu-001.pdf", "eu-001-str.xml", "tables.json", "words.jsonl")
        ),
        *(f"data/tables/engines/{name}/a.md" for name in ("truth", "one")),
    }


def test_a_damaged_archive_leaves_nothing(server, tmp_path):
    for source, content in {
        PUBTABLES: b"<html>",
        PUBTABNET: archive("README.md"),
        ICDAR: archive("icdar2013-dataset/competition-dataset-eu/a.pdf"),
        ENGINES: b"",
    }.items():
        server.files[source.archive_url("")] = content
    faults = fetch_tables(tmp_path / "tables", tmp_path, server.url)
    assert "damaged" in faults[0] and "expected files" in faults[1] and not list(tmp_path.iterdir())


def test_a_users_own_labels_are_not_replaced(server, tmp_path):
    (tmp_path / "labels.csv").write_text("file,label")
    with pytest.raises(UserError, match="lists other pages"):
        fetch_pages(tmp_path, tmp_path, server.url)


def test_edits_rebuild_the_real_derived_pages(real_data):
    listed = pd.read_csv(real_data / "pages" / "labels.csv")
    assert listed.equals(pd.read_csv(REAL_PAGES))
    pairs = listed.query("kind == 'derived'").merge(listed.query("kind == 'original'"), on=["repo", "path"])
    assert len(pairs) == 40
    for row in pairs.itertuples():
        theirs, original = (Image.open(real_data / "pages" / file) for file in (row.file_x, row.file_y))
        ours = Image.fromarray(edited(np.asarray(original), row.edits_x))
        assert ours.width / ours.height == pytest.approx(theirs.width / theirs.height, rel=0.005)
        assert (
            np.corrcoef(*(np.ravel(image.resize((50, 50), Image.BOX)) for image in (ours, theirs)))[0, 1]
            > 0.95
        )


def test_another_image_is_not_taken_for_a_page(server, tmp_path):
    Image.new("L", (50, 50), 255).save(blank := BytesIO(), "PNG")
    server.files.update({path: blank.getvalue() for path in server.files if "/raw/" in path})
    faults = fetch_pages(tmp_path / "pages", tmp_path, server.url)
    assert (
        len(faults) == 5 and all("SHA-256" in fault for fault in faults) and not list(tmp_path.rglob("*.*"))
    )


def test_a_request_to_wait_is_honoured(server, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    server.busy = [formatdate(time.time() + 100, usegmt=True), "7"]
    download(PUBTABNET.archive_url(server.url), tmp_path / "file")
    assert waits == [7, pytest.approx(100, abs=20)] and (tmp_path / "file").exists()


def test_a_long_wait_ends_the_run_with_no_further_request(server, tmp_path):
    server.busy = ["3600"]
    status, said = fetch(server, tmp_path)
    assert status == 1 and "3,600 seconds" in said and len(server.asked) == 1


def test_a_folder_that_the_first_release_fetched_is_completed(server, tmp_path):
    earlier = pd.read_csv(REAL_PAGES)[:126].drop(columns="sha256")
    earlier.to_csv(tmp_path / "labels.csv", index=False)
    for name in earlier.file:
        (tmp_path / name).touch()
    assert not fetch_pages(tmp_path, tmp_path / "downloads", server.url)
    assert len(server.asked) == 22 and len(pd.read_csv(tmp_path / "labels.csv")) == 149


def test_the_two_sides_of_a_spread():
    assert [edited(np.arange(10)[None], f"{side}:0.3").tolist() for side in ("left", "right")] == [
        [[0, 1, 2]],
        [[*range(3, 10)]],
    ]


def test_the_real_icdar_tables_are_rebuilt(real_data, tmp_path):
    for file in (theirs := real_data / "tables" / "icdar2013").glob("eu-*"):
        shutil.copyfile(file, tmp_path / file.name)
    index_icdar(tmp_path)
    built, expected = (json.loads((folder / "tables.json").read_bytes()) for folder in (tmp_path, theirs))
    assert len(built) == 71 and list(built) == list(expected)
    for one, other in zip(built.values(), expected.values()):
        assert from_html(one["html"]) == from_html(other["html"]) and one["area"] == pytest.approx(
            other["area"], abs=0.02
        )

"Fetching, from a local server that has GitHub's paths."

import tarfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from threading import Thread
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
from conftest import run
from PIL import Image

from layoutrepro.core.errors import UserError
from layoutrepro.pages.data.download import REAL_PAGES, edited, fetch_pages
from layoutrepro.pages.data.labels import read_real_pages
from layoutrepro.tables.data.download import PUBTABLES, PUBTABNET, fetch_tables


def archive(*names):
    with tarfile.open(fileobj=(data := BytesIO()), mode="w:gz") as made:
        for name in names:
            member = tarfile.TarInfo(f"repo-commit/{name}")
            if "link" in name:
                member.type, member.linkname = tarfile.SYMTYPE, "../.."
            made.addfile(member, BytesIO())
    return data.getvalue()


@pytest.fixture
def server():
    Image.linear_gradient("L").resize((100, 1500)).save(png := BytesIO(), "PNG")
    files = {
        f"/{r.repo}/raw/{r.commit}/{r.path}": png.getvalue() for r in pd.read_csv(REAL_PAGES).itertuples()
    }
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

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(path := unquote(self.path))
            self.send_response(200 if path in files else 404)
            self.send_header("Content-Length", len(content := files.get(path, b"")))
            self.end_headers()
            self.wfile.write(content[:50] if path in self.server.cut else content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.files, served.asked, served.cut = files, [], set()
        served.url = f"http://127.0.0.1:{served.server_port}"
        Thread(target=served.serve_forever, args=[0.01]).start()
        yield served
        served.shutdown()


def test_a_broken_download_is_the_only_one_repeated(server, tmp_path):
    server.cut = {path for path in server.files if path.endswith("teller1.jpg") or PUBTABNET.commit in path}
    first = run("layoutrepro", "fetch", tmp_path / "data", "--host", server.url)
    assert first.returncode == 1 and first.stderr.count("Cannot download") == 2
    assert "CDLA-Permissive-2.0" in first.stdout and len(read_real_pages(tmp_path / "data")) == 125

    broken, server.cut, server.asked = server.cut, set(), []
    assert run("layoutrepro", "fetch", tmp_path / "data", "--host", server.url).returncode == 0
    assert sorted(server.asked) == sorted(broken)
    assert {max(Image.open(file).size) for file in read_real_pages(tmp_path / "data").file[:3]} == {1400}
    others = {
        file.relative_to(tmp_path).as_posix() for file in tmp_path.rglob("*.*") if file.parent.name != "pages"
    }
    assert others == {
        "data/tables/pubtables/train/PMC1_table_0.xml",
        "data/tables/pubtables/val/PMC2_table_0.xml",
        "data/tables/pubtables/words/PMC2_table_0_words.json",
        "data/tables/pubtabnet/a.png",
        "data/tables/predictions/sample_gt.json",
    }


def test_a_damaged_archive_leaves_nothing(server, tmp_path):
    for source, content in {PUBTABLES: b"<html>", PUBTABNET: archive("README.md")}.items():
        server.files[source.archive_url("")] = content
    faults = fetch_tables(tmp_path / "tables", tmp_path, server.url)
    assert "damaged" in faults[0] and "expected files" in faults[1] and not list(tmp_path.iterdir())


def test_a_users_own_labels_are_not_replaced(server, tmp_path):
    (tmp_path / "labels.csv").write_text("file,label")
    with pytest.raises(UserError, match="lists other pages"):
        fetch_pages(tmp_path, tmp_path, server.url)


def test_edits_rebuild_the_real_derived_pages(real_data):
    listed = pd.read_csv(real_data / "pages" / "labels.csv")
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

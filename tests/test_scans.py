"Scans as archives really hold them: formats, damage, and scenes."

import os
import zlib
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import tifffile
from archives import rows
from conftest import run
from PIL import Image, ImageOps

from layoutrepro.core.errors import UserError
from layoutrepro.pages import tiff
from layoutrepro.pages.archive import classify
from layoutrepro.pages.images import as_grey, open_scan, read_scan, thumbnail
from layoutrepro.pages.masking import separator_mask
from layoutrepro.pages.routing import route


def test_every_form_of_a_page_gets_its_label_and_every_broken_file_a_cause(page, tmp_path):
    (top := tmp_path / "scans").mkdir()
    grey, large = np.asarray(page), page.resize((3 * page.width + 1, 3 * page.height + 1))
    for name in ("a.PNG", "=1+1, b.jpeg", "דף;=1.webp", "c.jp2", "d.tif", "e.pdf", "f.avif", "g.pgm"):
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


TIFFS = {
    "planar 48-bit": lambda grey: {
        "data": np.stack([grey * np.uint16(257)] * 3),
        "photometric": "rgb",
        "planarconfig": "separate",
    },
    "big-endian BigTIFF": lambda grey: {"data": grey, "bigtiff": True, "byteorder": ">"},
    "white is zero": lambda grey: {
        "data": ~grey,
        "photometric": "miniswhite",
        "compression": "zlib",
        "predictor": True,
    },
    "tiled JPEG": lambda grey: {"data": np.dstack([grey] * 3), "tile": (256, 256), "compression": "jpeg"},
    "ink on nothing": lambda grey: {
        "data": np.dstack([0 * grey, ~grey]),
        "photometric": "minisblack",
        "extrasamples": ["unassalpha"],
    },
    "floating point": lambda grey: {"data": grey / np.float32(255)},
    "12 bits in 16": lambda grey: {"data": grey * np.uint16(16)},
}


@pytest.mark.parametrize("form", TIFFS)
def test_a_tiff_of_any_layout_gives_its_pixels(page, tmp_path, form):
    tifffile.imwrite(tmp_path / "a.tif", **TIFFS[form](np.asarray(page)))
    assert np.abs(read_scan(tmp_path / "a.tif") - np.asarray(page, int)).mean() < 3


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        ("1", "group4"),
        ("1", "group3"),
        ("1", "packbits"),
        ("P", "tiff_lzw"),
        ("CMYK", "raw"),
        ("CMYK", "jpeg"),
        ("RGB", "jpeg"),
        ("YCbCr", "tiff_lzw"),
        pytest.param(
            "YCbCr",
            "raw",
            marks=pytest.mark.skipif(
                int(Image.__version__.split(".")[0]) < 13, reason="an older Pillow fails on it"
            ),
        ),
        ("LAB", "raw"),
    ],
)
def test_a_tiff_is_read_as_pillow_reads_it(page, tmp_path, mode, compression):
    page.convert("RGB").convert(mode).save(file := tmp_path / "a.tif", compression=compression)
    with Image.open(file) as opened:
        assert np.abs(read_scan(file) - as_grey(opened).astype(int)).mean() < 1


def test_only_a_smaller_copy_of_the_same_page_is_part_of_a_pyramid(page, tmp_path):
    with tifffile.TiffWriter(file := tmp_path / "a.tif") as writer:
        for frame in (page, page.reduce(2), page.reduce(4), page, ImageOps.mirror(page).reduce(2)):
            writer.write(np.asarray(frame), metadata=None)
    with open_scan(file) as readers:
        assert [read().shape[1] for read in readers] == [page.width, page.width, page.width // 2]


def test_a_long_tiff_is_listed_once(page, tmp_path, monkeypatch):
    tifffile.imwrite(
        file := tmp_path / "a.tif",
        np.arange(40, dtype=np.uint8)[:, None, None] * np.full((9, 9), 5, np.uint8),
    )
    monkeypatch.setattr(tiff, "pyramids_in", listed := Mock(wraps=tiff.pyramids_in))
    assert [read_scan(file, page=n + 1)[0, 0] for n in range(40)] == list(
        range(0, 200, 5)
    ) and listed.call_count == 1


def pdf_with(stream, size, bits=8):
    "A page that shows one deflated grey picture. PDFium rebuilds the missing index."
    draw = b"%d 0 0 %d 0 0 cm /I Do" % size
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 %d %d]/Resources<</XObject<</I 4 0 R>>>>/Contents 5 0 R>>"
        % size,
        b"<</Subtype/Image/Width %d/Height %d/ColorSpace/DeviceGray/BitsPerComponent %d" % (*size, bits)
        + b"/Filter/FlateDecode/Length %d>>stream\n%s\nendstream" % (len(stream), stream),
        b"<</Length %d>>stream\n%s\nendstream" % (len(draw), draw),
    ]
    return (
        b"%PDF-1.4\n"
        + b"".join(b"%d 0 obj\n%s\nendobj\n" % each for each in enumerate(objects, 1))
        + b"trailer<</Root 1 0 R>>"
    )


def test_a_pdf_whose_picture_does_not_decode_is_an_error(page, tmp_path):
    whole, nibbles = zlib.compress(page.tobytes()), np.asarray(page) >> 4
    for stream, bits in [(whole, 8), (zlib.compress((nibbles[:, ::2] << 4 | nibbles[:, 1::2]).tobytes()), 4)]:
        (file := tmp_path / "a.pdf").write_bytes(pdf_with(stream, page.size, bits))
        assert route(file).label == "L"
    for stream in (
        bytes(64) + whole[64:],
        whole[: len(whole) // 10],
        whole[:-5000],
        zlib.compress(page.tobytes()[:-9000]),
    ):
        file.write_bytes(pdf_with(stream, page.size))
        with pytest.raises(UserError, match="cut short or damaged"):
            route(file)


def test_a_pdf_that_has_lost_its_picture_is_an_error_and_a_blank_page_is_not(page, tmp_path):
    page.save(file := tmp_path / "a.pdf")
    indexed, whole = file.read_bytes(), pdf_with(zlib.compress(page.tobytes()), page.size)
    start = indexed.index(b"/Type /XObject") - 12
    for damaged in (
        indexed[:start] + bytes(512) + indexed[start + 512 :],
        whole.replace(b"/I 4 0", b"/I 9 0"),
    ):
        file.write_bytes(damaged)
        with pytest.raises(UserError, match="cut short or damaged"):
            route(file)
    file.write_bytes(whole.replace(b"/I Do", b"q Q  "))
    assert route(file).shape == "no_text"


@pytest.mark.parametrize("ending", [".jpg", ".pdf"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_jpeg_that_is_partly_wiped_is_an_error(page, tmp_path, ending, mode):
    page.convert(mode).save(file := tmp_path / f"a{ending}")
    whole = file.read_bytes()
    end = whole.rindex(b"\xff\xd9") + 2
    for start, stop in ((end // 2, end // 2 + 4096), (end // 3, end)):
        file.write_bytes(whole[:start] + bytes(stop - start) + whole[stop:])
        with pytest.raises(UserError, match="wiped with zeros"):
            route(file)


@pytest.mark.parametrize(
    "options", [{}, {"optimize": True}, {"progressive": True}, {"keep_rgb": True}], ids=str
)
@pytest.mark.parametrize("scale", [1, 2, 5])
def test_a_sound_jpeg_is_read_as_pillow_reads_it_whatever_pads_it(page, tmp_path, options, scale):
    sheet = Image.new("RGB", (scale * page.width + 3, 2 * scale * page.height + 1), "white")
    sheet.paste(page)  # optimised, the blank rest is a long run of zeros
    sheet.save(file := tmp_path / "a.jpg", **options)
    (expected := Image.open(file)).draft("L", (448, 448))
    expected, whole = np.asarray(expected.convert("L"), int), file.read_bytes()
    for content in (whole, whole + bytes(4096), whole[:-2] + bytes(600) + whole[-2:]):
        file.write_bytes(content)
        assert np.abs(read_scan(file) - expected).max() <= ("keep_rgb" in options)


def test_a_fax_picture_with_a_hole_is_an_error(page, tmp_path):
    page.convert("1", dither=Image.Dither.NONE).save(file := tmp_path / "a.pdf")
    assert b"CCITTFaxDecode" in (whole := file.read_bytes()) and route(file).label == "L"
    middle = len(whole) // 2
    file.write_bytes(whole[:middle] + bytes(500) + whole[middle + 500 :])
    with pytest.raises(UserError, match="cut short or damaged"):
        route(file)


def test_each_scene_gets_its_pages_labels(page, tmp_path):
    negative, (width, height) = ImageOps.invert(page), page.size
    spread = Image.fromarray(np.hstack([page, ImageOps.mirror(page)]))
    scenes = {
        "negative": (negative, [("L", "", "negative")]),
        "film": (ImageOps.expand(negative, 60, 235), [("L", "", "negative")]),
        "upside down": (page.rotate(180), [("Y", "", "")]),
        "landscape": (page.resize((height, width)), [("L", "", "")]),
        "spread": (spread, [("L", "left", ""), ("L_mirror", "right", "")]),
        "spread on film": (
            ImageOps.expand(ImageOps.invert(spread), 60, 235),
            [("L", "left", "negative"), ("L_mirror", "right", "negative")],
        ),
        "sideways": (page.rotate(-90, expand=True), [("L", "", "sideways")]),
    }
    scenes |= {
        f"bed {shade}": (ImageOps.expand(page, (90, 0, width, height), shade), [("L", "", "")])
        for shade in (10, 128, 250)
    }
    for name, (image, _) in scenes.items():
        image.save(tmp_path / f"{name}.jpg")
    classify(tmp_path, out := tmp_path / "pages.csv")
    for name, (_, expected) in scenes.items():
        found = [row for row in rows(out) if Path(row["path"]).stem == name]
        assert [(row["label"], row["side"], row["note"]) for row in found] == expected, name
        assert all((float(row["confidence"]) <= 0.5) == (name == "sideways") for row in found), name
    assert route(spread).confidence <= 0.5

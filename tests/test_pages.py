from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from layoutrepro.core.errors import UserError
from layoutrepro.pages.data.labels import read_real_pages
from layoutrepro.pages.images import as_grey, read_scan, thumbnail
from layoutrepro.pages.masking import responses, separator_mask
from layoutrepro.pages.reflections import (
    FLIPS,
    SHAPES,
    flip_image,
    flip_shape,
    label_of,
    picture,
    with_reflections,
)
from layoutrepro.pages.synthetic import SETTINGS, collection, page_of, random_book

seeds, flips = st.integers(0, 2**32), st.sampled_from(FLIPS)


@pytest.fixture(scope="module")
def page():
    return next(collection("clean", 8, purpose="example")).image


@given(st.sampled_from(SHAPES), st.lists(flips, max_size=6))
def test_any_run_of_flips_is_one_flip(shape, run):
    image = start = np.arange(6).reshape(2, 3)
    stepwise, combined = shape, FLIPS[0]
    for flip in run:
        image, stepwise, combined = flip_image(image, flip), flip_shape(stepwise, flip), combined ^ flip
    assert stepwise == flip_shape(shape, combined) and np.array_equal(image, flip_image(start, combined))


@settings(max_examples=30)
@given(st.sampled_from(list(SETTINGS)), st.sampled_from(SHAPES), seeds, flips)
def test_any_book_prints_any_shape_and_masking_commutes_with_flips(setting, shape, seed, flip):
    rng = np.random.default_rng(seed)
    small = thumbnail(page_of(random_book(setting, rng), shape, rng).image)
    assert small.std() > 2
    assert (separator_mask(flip_image(small, flip)) != flip_image(separator_mask(small), flip)).sum() <= 2


def test_collections_are_balanced_seeded_and_share_no_book():
    train, again, test = (
        list(collection("varied", 16, 1, purpose)) for purpose in ("train", "train", "test")
    )
    assert set(Counter(label_of(p.shape) for p in train).values()) == {2}
    assert all(np.array_equal(a.image, b.image) for a, b in zip(train, again))
    assert not {p.book for p in train} & {p.book for p in test}


@settings(max_examples=20)
@given(seeds, st.floats(0.5, 70), st.floats(0.5, 3))
def test_responses_match_scipy(seed, long, short):
    paper = np.random.default_rng(seed).random((224, 224)) > 0.3
    for ours, sigmas in zip(responses(paper, long, short), [(long, short), (short, long)]):
        assert np.abs(ours - ndimage.gaussian_filter(paper.astype(float), sigmas)).max() < 1e-5


def test_arrays_of_any_depth_give_one_mask(page):
    forms = [page / 255, page.astype(float), page.astype(np.uint16) * 257, page.astype(np.uint16) * 16]
    forms += [np.dstack([page] * 3), page[..., None], Image.fromarray(page), np.asfortranarray(page)]
    for form in forms:
        assert (separator_mask(form) == separator_mask(page)).mean() > 0.995


def test_a_page_of_zeros_and_ones_is_black_and_white(page):
    for dtype in (bool, np.uint8, int, float):
        assert np.array_equal(as_grey((page > 150).astype(dtype)), 255 * (page > 150))


def test_blank_and_tiny_pages():
    for shape in [(1, 1), (3, 5000), (5000, 1), (900, 600)]:
        assert separator_mask(np.full(shape, 230, np.uint8)).all()


@pytest.mark.parametrize(
    "array", [np.zeros(5), np.zeros((0, 5)), np.zeros((3, 50, 50)), np.full((5, 5), np.nan)]
)
def test_what_is_no_page_is_refused(array):
    with pytest.raises(UserError):
        separator_mask(array)


def test_files_as_scanners_save_them(page, tmp_path):
    image, exif = Image.fromarray(page), Image.Exif()
    exif[0x0112] = 6
    for name in ("turned.jpg", "turned.tif"):
        image.rotate(90, expand=True).save(tmp_path / name, exif=exif)
    image.convert("CMYK").save(tmp_path / "cmyk.jpg")
    image.convert("RGB").quantize(64).save(tmp_path / "palette.tif", compression="tiff_lzw")
    image.save(tmp_path / "a-png.jpg", format="PNG")
    Image.fromarray(page.astype(np.uint16) * 257).save(tmp_path / "16-bit.png")
    Image.fromarray(~page * np.uint16(257)).save(tmp_path / "negative.tif", tiffinfo={262: 0})
    for file in tmp_path.iterdir():
        with Image.open(file) as opened:
            assert np.array_equal(as_grey(opened), read_scan(file, 2000)), file.name
        assert np.abs(read_scan(file, 2000).astype(int) - page).mean() < 6, file.name
    (tmp_path / "empty.jpg").touch()
    for name in ("empty.jpg", "absent.jpg"):
        with pytest.raises(UserError, match=name):
            read_scan(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        "file,label,book\na.jpg,L,007\n",
        '\ufeffMy pages, 2nd try\r\n\r\nLABEL; File;Book\r\n;;\r\nl ;a.jpg;"007"\r\n',
        "file\tlabel\tbook\ra.jpg\tL\t007\ra.jpg\tL\t007\r",
    ],
)
def test_labels_as_spreadsheets_save_them(tmp_path, text):
    (tmp_path / "pages").mkdir()
    (tmp_path / "pages" / "a.jpg").touch()
    (tmp_path / "pages" / "labels.csv").write_bytes(text.encode())
    assert read_real_pages(tmp_path).to_numpy().tolist() == [
        [tmp_path / "pages" / "a.jpg", "L", "L", "original", "007", 0, ""]
    ]


def test_every_real_page_is_read(real_data):
    pages = read_real_pages(real_data)
    assert len(pages) == len(list((real_data / "pages").glob("*.jpg")))
    assert all(separator_mask(file).any() for file in pages.file)


def test_images_and_shapes_must_be_as_many():
    with pytest.raises(UserError, match="one shape for each"):
        with_reflections(np.zeros((2, 4, 4)), ["C"])


def test_each_reflection_keeps_its_own_label():
    shapes = [shape for shape in SHAPES if shape != "Y"]
    images, flipped = with_reflections(np.stack([picture(shape) for shape in shapes]), shapes)
    assert len({image.tobytes() for image in images[::9]}) > 1
    assert all(np.array_equal(image, picture(shape)) for image, shape in zip(images, flipped, strict=True))
    assert flipped[2::9] == ["L", "L_mirror", "L_flipped", "L_mirror_flipped"]


def test_the_mask_keeps_gutters_of_either_direction_and_no_text():
    page = np.where(np.random.default_rng(0).random((224, 224)) > 0.5, 255, 0).astype(np.uint8)
    page[:, 110:116] = page[60:66] = 255
    mask = separator_mask(page)
    assert mask[:, 111:115].all() and mask[61:65].all() and not mask[80:, :100].any()


def test_the_pages_of_a_book_share_their_size_and_paper():
    pages = list(collection("clean", 20))
    looks = pd.DataFrame(
        {"book": p.book, "paper": np.quantile(p.image, 0.95), "width": p.image.shape[1]} for p in pages
    )
    assert (looks.groupby("book").std().mean() < looks.drop(columns="book").std() / 3).all()
    assert min(len(page.image) for page in pages) > 900

"""Data in the formats of other libraries, written by those libraries."""

import io
import json
import lzma
import os
import pickle
import sys
import tarfile
import zipfile

import numpy as np
import pytest

fusec = pytest.importorskip("fusec")
Image = pytest.importorskip("PIL.Image")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RNG = np.random.default_rng(0)
X, Y = RNG.integers(0, 256, (12, 4, 6), dtype="u1"), np.arange(12) % 3
SPLITS = {"train": slice(0, 8), "test": slice(8, 12)}


def expect_the_set(path, x=X[:, None], classes=3, **options):
    loaded = fusec.load_data(path, x.shape[1:], classes, **options)
    for (images, labels), rows in zip(loaded, SPLITS.values(), strict=True):
        assert np.array_equal(images, x[rows]) and np.array_equal(labels, Y[rows])


def encoded(image, kind="png", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def read_image(folder, name, content, shape):
    for split in SPLITS:
        (folder / split / "0").mkdir(parents=True)
        (folder / split / "0" / name).write_bytes(content)
    return fusec.load_data(folder, shape, 1)[0].images[0].transpose(1, 2, 0)


@pytest.mark.parametrize(
    "kind, mode",
    [
        ("bmp", "RGB"),
        ("webp", "RGB"),
        ("tiff", "CMYK"),
        ("gif", "P"),
        ("ppm", "L"),
        ("jpeg", "CMYK"),
    ],
)
def test_image_formats(tmp_path, kind, mode):
    content = encoded(Image.fromarray(X[:3].transpose(1, 2, 0)).convert(mode), kind)
    expected = Image.open(io.BytesIO(content)).convert("RGB")
    assert np.array_equal(read_image(tmp_path, f"a.{kind}", content, (3, 4, 6)), expected)


def test_deep_tiff_keeps_its_levels(tmp_path):
    deep = X[0].astype("u2") * 16 + 1
    read = read_image(tmp_path, "a.tif", encoded(Image.fromarray(deep), "tiff"), (1, 4, 6))
    assert np.allclose(read[..., 0] * 65535, deep)


def test_what_pillow_would_cut_short_is_refused(tmp_path):
    pages = [Image.fromarray(x) for x in X[:2]]
    stack = encoded(pages[0], "tiff", save_all=True, append_images=pages[1:])
    with pytest.raises(fusec.Error, match="a.tif: .*a stack"):
        read_image(tmp_path / "stack", "a.tif", stack, (1, 4, 6))
    with pytest.raises(fusec.Error, match="a.ppm: .*more than 8 bits"):
        read_image(tmp_path / "deep", "a.ppm", b"P6 1 1 65535 " + bytes(6), (3, 1, 1))


def test_jpeg_is_turned_when_xmp_comes_first(tmp_path):
    (exif := Image.Exif())[0x112] = 6
    plain = encoded(Image.fromarray(X[0]), "jpeg", exif=exif)
    xmp = b"http://ns.adobe.com/xap/1.0/\0<x/>"
    content = plain[:2] + b"\xff\xe1" + (len(xmp) + 2).to_bytes(2, "big") + xmp + plain[2:]
    expected = np.rot90(Image.open(io.BytesIO(plain)), -1)
    assert np.array_equal(read_image(tmp_path, "a.jpg", content, (1, 6, 4))[..., 0], expected)


def test_damaged_image_is_named(tmp_path):
    with pytest.raises(fusec.Error, match="a.gif: cannot read it"):
        read_image(tmp_path, "a.gif", b"GIF89a", (1, 4, 6))


@pytest.mark.parametrize("form", ["images", "lists", "columns"])
def test_parquet_in_shards(tmp_path, form):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {
        "images": {
            "img": [{"bytes": encoded(Image.fromarray(x)), "path": None} for x in X],
            "coarse": Y // 2,
        },
        "lists": {"signal": X.tolist()},
        "columns": {f"pixel{i}": column for i, column in enumerate(X.reshape(12, -1).T)},
    }[form]
    features = {"coarse": {"names": ["a", "b"]}, "fine": {"names": ["z", "y", "x"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table(columns | {"fine": Y}, metadata=metadata)
    for name, first in (
        ("train-00000-of-00002", 0),
        ("train-00001-of-00002", 4),
        ("test-00000-of-00001", 8),
    ):
        parquet.write_table(table.slice(first, 4), tmp_path / f"{name}.parquet")
    expect_the_set(tmp_path)


@pytest.mark.parametrize("index", [None, "patient", "label"])
def test_the_index_of_a_frame_in_parquet_is_no_pixel(tmp_path, index):
    pytest.importorskip("pyarrow")
    frame = pytest.importorskip("pandas").DataFrame(X.reshape(12, -1), RNG.permutation(12))
    frame = frame.rename(columns=str).assign(label=Y)
    frame = frame.set_index("label") if index == "label" else frame.rename_axis(index)
    for split, rows in SPLITS.items():
        frame.iloc[rows].to_parquet(tmp_path / f"{split}.parquet")
    expect_the_set(tmp_path)


def test_webdataset_shards(tmp_path):
    def write(name, first, kinds):
        with tarfile.open(tmp_path / name, "w") as shard:
            for i in range(first, first + 4):
                parts = {"png": encoded(Image.fromarray(X[i])), "cls": b"%d" % Y[i], "json": b"{}"}
                for kind in kinds:
                    (entry := tarfile.TarInfo(f"{i:04}.{kind}")).size = len(parts[kind])
                    shard.addfile(entry, io.BytesIO(parts[kind]))

    write("set-000.tar", 0, ["png", "json"])
    write("set-001.tar", 4, ["png", "json"])
    with pytest.raises(fusec.Error, match="parts of one set"):
        fusec.load_data(tmp_path, (1, 4, 6), 3)
    for shard in tmp_path.iterdir():
        shard.unlink()
    for name, first in ("train-000.tar", 0), ("train-001.tar", 4), ("test-000.tar", 8):
        write(name, first, ["png", "cls", "json"])
    expect_the_set(tmp_path)


def test_hdf5(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "set.h5", "w") as file:
        file["list_classes"] = [b"a", b"b", b"c"]
        for split, rows in SPLITS.items():
            file[f"{split}/data"], file[f"{split}/target"] = X[rows], Y[rows]
    expect_the_set(tmp_path / "set.h5")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_cifar_pickles_by_name(tmp_path, monkeypatch, protocol):
    x = RNG.integers(0, 256, (12, 3, 32, 32), dtype="u1")
    (folder := tmp_path / "cifar-10-batches-py").mkdir()
    for name, first in ("data_batch_1", 0), ("data_batch_2", 4), ("test_batch", 8):
        batch = {
            b"data": x[first : first + 4].reshape(4, -1),
            b"labels": Y[first : first + 4].tolist(),
        }
        (folder / name).write_bytes(pickle.dumps(batch, protocol))
    (folder / "batches.meta").write_bytes(pickle.dumps({b"label_names": [b"a", b"b"]}, protocol))
    monkeypatch.setenv("FUSEC_DATA", str(tmp_path))
    expect_the_set("cifar10", x, 10)


def test_a_pickle_runs_nothing(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": MakesFolder()}, 2))
    with pytest.raises(fusec.Error, match="would run .*mkdir"):
        fusec.load_data(tmp_path, (3, 32, 32), 10)
    assert not (tmp_path / "made").exists()


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    (tmp_path / "python").write_text(f'#!/bin/sh\nexec {sys.executable} -S -E "$@"\n')
    (tmp_path / "python").chmod(0o755)
    (tmp_path / "set.h5").write_bytes(b"\x89HDF")
    monkeypatch.setenv("FUSEC_PYTHON", str(tmp_path / "python"))
    with pytest.raises(fusec.Error, match="set.h5: .*pip install h5py"):
        fusec.load_data(tmp_path / "set.h5", (1, 4, 6), 3)


@pytest.mark.parametrize("name", ["set.zip", "set.tar.bz2", "set.tar.xz"])
def test_archives_keep_names_that_are_not_ascii(tmp_path, name):
    for split, rows in SPLITS.items():
        for i in range(rows.start, rows.stop):
            (folder := tmp_path / "set" / split / ["âne", "été", "猫"][Y[i]]).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(X[i]).save(folder / f"{i}.png")
    if name.endswith("zip"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for file in (tmp_path / "set").rglob("*"):
                archive.write(file, file.relative_to(tmp_path))
    else:
        with tarfile.open(tmp_path / name, "w:" + name.split(".")[-1]) as archive:
            archive.add(tmp_path / "set", "set")
    expect_the_set(tmp_path / name)


def test_a_large_npz_and_a_file_in_xz(tmp_path):
    x = RNG.integers(0, 256, (12, 1, 800, 800), dtype="u1")
    np.savez(
        tmp_path / "set.npz",
        **{
            f"{part}_{split}": array[rows]
            for split, rows in SPLITS.items()
            for part, array in (("x", x), ("y", Y))
        },
    )
    expect_the_set(tmp_path / "set.npz", x)
    (folder := tmp_path / "tables").mkdir()
    for split, rows in SPLITS.items():
        with lzma.open(folder / f"{split}.csv.xz", "w") as file:
            np.savetxt(file, np.c_[X.reshape(12, -1), Y][rows], "%d", ",")
    expect_the_set(folder, label_column="last")

"""Turns Parquet, HDF5, CIFAR's pickles and the rarer image formats into forms that fusec reads.

usage: convert.py FOLDER CLASSES LABEL_COLUMN

FOLDER holds the files 0, 1, ... and their `paths`. The zip archive FOLDER/converted gets what each
holds, under its number. A message for the user goes to FOLDER/error.
"""

import io
import json
import os
import pickle
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Members = Iterator[tuple[str, Any]]
"""Names, each with bytes, an array, or a list of class names."""

FOLDER, CLASSES, LABEL_COLUMN = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
LABEL_NAMES = ("label", "labels", "class", "target", "y")


def is_deep(image: Any) -> bool:
    if image.format == "TIFF":
        return max(image.tag_v2.get(258, [1])) > 8  # BitsPerSample.
    # A PPM that is not read raw has its greatest value last.
    return image.format == "PPM" and image.tile[0][0] != "raw" and image.tile[0][3][-1] > 255


def read_image(files: list[Path]) -> Members:
    from PIL import Image, ImageOps, ImageSequence

    image: Any = Image.open(files[0], formats=["BMP", "GIF", "PPM", "TIFF", "WEBP"])
    # Pillow would keep only the high bytes of such colours, and the first of such pages.
    if len(image.getbands()) > 1 and is_deep(image):
        raise ValueError("its colours have more than 8 bits; save it as a 16-bit PNG")
    pages = ImageSequence.Iterator(Image.open(files[0])) if image.format == "TIFF" else []
    if [page.size for page in pages].count(image.size) > 1:
        raise ValueError("it is a stack of images; save each as a file, or the arrays as .npz")
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or (
        image.mode == "I" and not all(0 <= x < 65536 for x in image.getextrema())
    ):
        raise ValueError(
            "its pixels are not whole numbers of 8 or 16 bits; save the arrays as .npz"
        )
    if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I", "I;16", "I;16B"):
        image = image.convert("RGB")
    png = io.BytesIO()
    (image.convert("I;16") if image.mode == "I" else image).save(png, "png", compress_level=1)
    yield "", png.getvalue()


def read_hdf5(files: list[Path]) -> Members:
    import h5py

    with h5py.File(files[0]) as file:
        names: list[str] = []
        file.visit(names.append)
        for name in names:
            if isinstance(item := file[name], h5py.Dataset) and item.ndim > 0:
                array = item.asstr("utf-8")[()].astype(str) if item.dtype.kind in "OS" else item[()]
                is_list = re.search("classes$|(class|label)_names$", name) and len(item) <= CLASSES
                yield (name, list(array)) if is_list else (f"/{name}.npy", array)


class Recorded:
    """Stands for every class and function that a pickle names, so that none of them runs."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, ()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def content(self) -> bytes:
        """Of an array of bytes. Protocol 2 has them as text, and protocol 5 as an argument."""
        found = self.state[-1] if self.state else self.arguments[0]
        found = found.arguments[0] if isinstance(found, Recorded) else found
        return found.encode("latin-1") if isinstance(found, str) else bytes(memoryview(found))


class InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Recorded]:
        if module.split(".")[0] not in ("numpy", "_codecs"):
            raise ValueError(f"this pickle would run {module}.{name}; save the arrays as .npz")
        return Recorded


def read_cifar(files: list[Path]) -> Members:
    import numpy as np

    def text(value: Any) -> str:
        value = value.content() if isinstance(value, Recorded) else value
        return value if isinstance(value, str) else bytes.decode(value)

    loaded = [
        InertUnpickler(io.BytesIO(file.read_bytes()), encoding="latin-1").load() for file in files
    ]
    batches = [{text(key): value for key, value in batch.items()} for batch in loaded]
    level = "coarse" if CLASSES == 20 or LABEL_COLUMN.startswith("coarse") else "fine"
    if names := batches[0].get("label_names", batches[0].get(f"{level}_label_names")):
        yield "", [text(name) for name in names]
    elif "data" in batches[0]:
        split = "train_" if "data_batch" in PATHS[int(files[0].name)].name else ""
        pixels: Any = np.frombuffer(b"".join(batch["data"].content() for batch in batches), "u1")
        labels = [k for batch in batches for k in batch.get("labels") or batch[f"{level}_labels"]]
        yield f"/{split}images.npy", pixels.reshape(len(labels), 3, 32, 32)
        yield f"/{split}labels.npy", np.array(labels, "i8")
    else:
        raise ValueError("this pickle is not one of CIFAR's; save the arrays as .npz")


def read_parquet(files: list[Path]) -> Members:
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv, parquet

    table = pa.concat_tables(parquet.ParquetFile(file).read() for file in files)
    # pandas keeps a frame's index as columns. One with the labels stays.
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    kept = (LABEL_COLUMN.lower(), *LABEL_NAMES)
    table = table.drop_columns([x for x in index if isinstance(x, str) and x.lower() not in kept])
    kinds = pa.types.is_nested, pa.types.is_binary, pa.types.is_large_binary
    inputs = [field.name for field in table.schema if any(kind(field.type) for kind in kinds)]
    if not inputs:
        csv.write_csv(table, text := io.BytesIO())
        yield "/table.csv", text.getvalue()
        return
    hub = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    named = {key: kind["names"] for key, kind in hub.get("features", {}).items() if "names" in kind}
    others = [name for name in table.column_names if name not in inputs]
    labels = (
        [name for name in others if name == LABEL_COLUMN]
        or [name for name in named if len(named[name]) == CLASSES]
        or [name for name in others if name.lower() in LABEL_NAMES]
        or [name for name in others if name.lower() not in ("id", "index", "path")]
    )
    inputs = [name for name in inputs if name in ("image", "img")] or inputs
    if len(inputs) > 1 or len(labels) > 1:
        raise ValueError(f"one of {inputs} must be the images, and --label-column one of {others}")
    values, classes = table[inputs[0]].to_pylist(), table[labels[0]].to_pylist() if labels else []
    classes = [] if set(classes) <= {-1, None} else classes  # The hub's mark for hidden labels.
    if None in values or None in classes:
        raise ValueError(
            f"row {(values if None in values else classes).index(None) + 1} has an empty cell"
        )
    if labels and labels[0] in named:
        yield "", named[labels[0]]
    if isinstance(values[0], list):
        yield "/images.npy", np.array(values)
        yield from [("/labels.npy", np.array(classes))] if classes else []
        return
    for row, image in enumerate(values):
        folder = "/" + re.sub(r"^\.|[/\\]", "_", str(classes[row])) if classes else ""
        if not (image := image["bytes"] if isinstance(image, dict) else image):
            raise ValueError(f"row {row + 1} holds only the path of its image")
        yield f"{folder}/{row + 1}.png", image


def add(archive: zipfile.ZipFile, number: str, name: str, content: Any) -> None:
    if isinstance(content, list):
        archive.writestr(f"{number}/label_names.txt", "\n".join(map(str, content)))
    elif isinstance(content, bytes):
        archive.writestr(number + name, content)
    else:
        with archive.open(number + name, "w", force_zip64=True) as member:
            sys.modules["numpy"].save(member, content, allow_pickle=False)


PATHS = [Path(os.fsdecode(path)) for path in (FOLDER / "paths").read_bytes().split(b"\0")[:-1]]
READERS = {b"PAR1": read_parquet, b"\x89HDF": read_hdf5, b"\x80": read_cifar}
shards: dict[tuple[Any, Path], list[Path]] = {}
for index, path in enumerate(PATHS):
    with open(FOLDER / str(index), "rb") as opened:
        head = opened.read(4)
    reader = READERS.get(head) or READERS.get(head[:1], read_image)
    if reader in (read_parquet, read_cifar):
        path = path.with_name(re.sub(r"\d+-of-\d+.*|^\d+\.|part-\d+.*|batch_\d+", "#", path.name))
    shards.setdefault((reader, path), []).append(FOLDER / str(index))
with zipfile.ZipFile(FOLDER / "converted", "w") as converted:
    for (reader, _), files in shards.items():
        try:
            for member in reader(files):
                add(converted, files[0].name, *member)
        except Exception as error:  # Each library has its own kinds for a damaged file.
            cause = f"cannot read it: {error}".replace(
                str(files[0]), PATHS[int(files[0].name)].name
            )
            if isinstance(error, ModuleNotFoundError):
                package = str(error.name).replace("PIL", "pillow")
                cause = (
                    f"this format needs the package {package}, which {sys.executable} lacks; run"
                    f" 'pip install {package}', or set $FUSEC_PYTHON to a Python that has it"
                )
            (FOLDER / "error").write_bytes(os.fsencode(f"{PATHS[int(files[0].name)]}: {cause}"))
            sys.exit(1)

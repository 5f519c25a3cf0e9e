"""The part of `fusec export --to onnx` and `fusec import` that needs the onnx package.

usage: main.py FOLDER export
           FOLDER/{model.json,weights} to FOLDER/model.onnx
       main.py FOLDER import NET WEIGHTS SHAPE [values] [check]
           NET to FOLDER/{model.cnn,weights}, and for the check FOLDER/examples

fusec holds a copy of these files and runs it. A message for the user goes to FOLDER/error.
"""

import importlib.util
import json
import sys
from pathlib import Path


def run(folder: Path, command: str, *words: str) -> None:
    if sys.version_info < (3, 10) or not importlib.util.find_spec("onnx"):  # noqa: UP036
        raise ValueError(
            f"ONNX needs Python 3.10 or newer with the package onnx, which {sys.executable} is not;"
            " run 'pip install onnx', or set $FUSEC_PYTHON to a Python that has it"
        )
    import weight_files

    if command == "export":
        from to_onnx import export

        model = json.loads((folder / "model.json").read_text(encoding="utf-8"))
        exported = export(model, *weight_files.read(folder / "weights"))
        (folder / "model.onnx").write_bytes(exported.SerializeToString())
    else:
        from from_onnx import import_file

        path, weights_path, shape, *flags = words
        sample = tuple(int(size) for size in shape.split())
        imported = import_file(path, weights_path, "values" in flags, sample)
        (folder / "model.cnn").write_text(imported.text, encoding="utf-8")
        weight_files.write(folder / "weights", imported.weights, imported.metadata)
        try:
            if "check" in flags:
                weight_files.write(folder / "examples", *imported.examples())
        except ValueError as error:
            imported.remarks.append(f"note: the import is not checked, because {error}")
        for remark in imported.remarks:
            print(remark, file=sys.stderr)


if __name__ == "__main__":
    try:
        run(Path(sys.argv[1]), *sys.argv[2:])
    except ValueError as error:
        Path(sys.argv[1], "error").write_text(str(error), encoding="utf-8", errors="replace")
        sys.exit(1)

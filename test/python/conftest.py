"""Fixtures that run the built command. $FUSEC names it, if it is not build/bin/fusec."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def pytest_configure(config):
    # Triton reads this when it is first imported, which PyTorch may do at any time.
    if not Path("/dev/nvidiactl").exists():
        os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def fusec():
    program = os.environ.get("FUSEC", ROOT / "build/bin/fusec")

    def run(*arguments, status=0, **variables):
        result = subprocess.run(
            [program, *map(str, arguments)],
            capture_output=True,
            text=True,
            env=os.environ | {"FUSEC_PYTHON": sys.executable} | variables,
        )
        assert result.returncode == status, result.stderr
        return result

    return run


@pytest.fixture
def exported(fusec, tmp_path):
    """Exports a model, given as a path or as text, and imports the Python file."""

    def export(model, *options, to="torch"):
        path = tmp_path / f"{to}{len(list(tmp_path.iterdir()))}.py"
        if isinstance(model, str):
            path.with_suffix(".cnn").write_text(model)
            model = path.with_suffix(".cnn")
        fusec("export", model, "--to", to, "-o", path, *options)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return export


@pytest.fixture(scope="session")
def noise_data(tmp_path_factory):
    """A folder of IDX files with random 8x8 images of 4 classes: 21 to train on, 9 to test."""
    np = pytest.importorskip("numpy")
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for split, count in (("train", 21), ("t10k", 9)):
        images, labels = random.integers(256, size=(count, 8, 8)), np.arange(count) % 4
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"{split}-{name}-ubyte").write_bytes(head + array.astype("u1").tobytes())
    return folder

"""The exported CUDA builds with nvcc alone, and on a GPU it trains as fusec does."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")

MODEL = """
    image = input(shape=[1, 8, 8], mean=0.5, std=0.3)
    conv = conv2d(mirror(alternate_flip(image), view()), channels=4, kernel=3, padding=1)
    norm = relu(batchnorm(conv))
    fc = linear(flatten(maxpool2d(norm, kernel=2)), features=4)
    output softmax(fc)
    train optimizer=adamw(lr=0.01, eps=1e-4), schedule=onecycle(), batch=8, epochs=3,
          average=0.5, views=2
    train "fc", optimizer=rmsprop(eps=1e-4), schedule=step_decay(steps_per_epoch, 0.5)
"""


@pytest.fixture(scope="module")
def library(fusec, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    (folder / "model.cnn").write_text(MODEL)
    fusec("export", folder / "model.cnn", "--to", "cuda", "-o", folder / "net")
    subprocess.run(["make", "-j2", "-C", folder / "net"], check=True)
    return folder / "net"


def test_builds_with_no_trace_of_fusec(library):
    sources = [*library.glob("*.[ch]"), *library.glob("*.cu"), library / "Makefile"]
    assert len(sources) == 6
    assert not [path for path in sources if "fusec" in path.read_text().lower()]
    assert subprocess.run([library / "example"], capture_output=True).returncode == 2


@pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="there is no GPU")
def test_trains_as_fusec_does(library, fusec, noise_data, tmp_path):
    load_file = pytest.importorskip("safetensors.numpy").load_file
    start, end, got = (tmp_path / name for name in ("start", "end", "got"))
    options = library.parent / "model.cnn", "--data", noise_data, "--no-shuffle"
    fusec(*options, "--save", start)
    fusec(*options, "--load", start, "--save", end, "--json", tmp_path / "end.json")
    output = subprocess.check_output([library / "example", noise_data, got, start], text=True)

    expected = json.loads((tmp_path / "end.json").read_text())["test_loss"]
    assert float(re.findall(r"loss (\S+)", output)[-1]) == pytest.approx(expected, rel=1e-3)
    assert load_file(got).keys() == load_file(end).keys()
    for name, value in load_file(end).items():
        assert load_file(got)[name] == pytest.approx(value, abs=1e-3), name

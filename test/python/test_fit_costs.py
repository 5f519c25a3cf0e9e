"""tools/fit_costs.py, on timings that the cost models themselves give with other coefficients."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("numpy")
ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(os.environ.get("FUSEC", ROOT / "build/bin/fusec")).parent
sys.path.insert(0, str(ROOT / "tools"))
fit_costs = pytest.importorskip("fit_costs")


def test_the_fit_finds_a_coefficient_that_differs(tmp_path):
    opt = PROGRAMS / "fusec-opt"
    timings = []
    for seed in range(3):
        model = fit_costs.random_model(random.Random(seed), wide=False)
        plan = ("--from=model", "--arch=cpu", "--fuse=none", "--passes=build-step,schedule")
        schedule = fit_costs.run(opt, *plan, text=model)
        estimate = ("--from=schedule", "--passes=estimate", "--cost=launch=90000")
        kernels = json.loads(fit_costs.run(opt, *estimate, text=schedule))["kernels"]
        times = {name: models["partition"]["us"] for name, models in kernels.items()}
        timings.append({"seed": seed, "schedule": schedule, "us": times})
    saved = tmp_path / "timings.json"
    saved.write_text(json.dumps({"version": 1, "models": timings}))

    command = [sys.executable, ROOT / "tools/fit_costs.py", "fit", opt, saved]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    before, after = map(float, re.findall(r"outside the fit +partition +\d+ +([\d.]+)x", report))
    assert before > 1.5
    assert after < 1.1
    assert float(re.search(r"^launch +\S+ +(\S+)", report, re.M)[1]) == pytest.approx(90000, 0.1)


def test_measuring_times_every_kernel_of_a_schedule(tmp_path):
    saved = tmp_path / "timings.json"
    options = ["--device", "cpu", "--models", "1", "--first", "36"]
    subprocess.run(
        [sys.executable, ROOT / "tools/fit_costs.py", "measure", PROGRAMS, saved, *options],
        check=True,
    )
    (timing,) = json.loads(saved.read_text())["models"]
    assert set(timing["us"]) == set(re.findall(r"^kernel (\w+)", timing["schedule"], re.M))
    assert min(timing["step_us"], *timing["us"].values()) > 0

"""Times the training step of networks of growing size, in fusec and in its strongest peers.

    compare.py ladder                            # every network in networks/
    compare.py ladder mode1 lenet --models 64    # many models at once: fusec sweep beside vmap

A system is NAME:PRECISION. `graph` is PyTorch in a CUDA graph, `compile` adds torch.compile, and
`matmul` is JAX with convolutions as matrix products. The data is MNIST, padded to each input.
"""

import argparse
import importlib
import json
import math
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from peerlib.network import Network
from peerlib.program import add_program_option, report_of, run_fusec
from peerlib.turns import Figures, alone, take_turns

NETWORKS = {path.stem: path for path in (Path(__file__).parent / "networks").glob("*.cnn")}
SYSTEMS = ("fusec", "graph", "compile", "jax", "matmul")
TEST_SAMPLES = 2000


def parse_arguments(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    add = parser.add_argument
    add("networks", nargs="*", metavar="NETWORK", help=f"of {', '.join(sorted(NETWORKS))}")
    add("--systems", help="default: fusec in bf16 and tf32, and its fastest peers in bf16")
    add("--models", type=int, default=1, help="how many train at once; the time is for each")
    add("--data", default="mnist", help="the path or name of MNIST")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only checks this script")
    add("--patience", type=float, default=1800, help="seconds for compiling")
    add("--json", type=Path, help="where to write the times")
    add_program_option(parser)
    options = parser.parse_args(words)
    peers = "jax:bf16,matmul:bf16" if options.models > 1 else "compile:bf16,jax:bf16"
    options.systems = (options.systems or f"fusec:bf16,fusec:tf32,{peers}").split(",")
    for name, _, precision in (system.partition(":") for system in options.systems):
        if name not in SYSTEMS or precision not in ("bf16", "tf32"):
            parser.error(f"a system is one of {', '.join(SYSTEMS)}, then :bf16 or :tf32")
        if options.models > 1 and name in ("graph", "compile"):
            parser.error(f"'{name}' trains one model at a time")
    if unknown := set(options.networks) - set(NETWORKS):
        parser.error(f"there is no network {', '.join(sorted(unknown))}")
    if options.models < 1:
        parser.error("--models must be at least 1")
    return options


def load_networks(options: argparse.Namespace, folder: Path) -> dict[str, Network]:
    """The smallest first, if none are named."""
    run_fusec(
        options.fusec, "bench", NETWORKS["mode1"], "--data", options.data, "--save-data", folder
    )
    networks = {}
    for name in options.networks or NETWORKS:
        model = report_of(options.fusec, "export", NETWORKS[name], "--to=json", option="-o")
        layers = model["graph"]["nodes"][:-1]  # Without the softmax.
        _, channels, size, _ = layers[0]["sizes"]
        networks[name] = Network(layers, folder / f"{channels}x{size}.npz")
        if networks[name].data.exists():
            continue
        arrays, margin = {}, [((size - 28) // 2,) * 2] * 2
        for split, count in (("train", None), ("test", TEST_SAMPLES)):
            images = np.load(folder / f"{split}_images.npy")[:count]
            arrays[f"x_{split}"] = np.pad(images, [(0, 0)] * 2 + margin).repeat(channels, 1)
            arrays[f"y_{split}"] = np.load(folder / f"{split}_labels.npy")[:count]
        np.savez(networks[name].data, **arrays)
    order = options.networks or sorted(networks, key=lambda name: networks[name].flops())
    return {name: networks[name] for name in order}


def prepare(
    options: argparse.Namespace, name: str, network: Network, system: str
) -> Callable[[], Figures]:
    system, precision = system.split(":")
    if system != "fusec":
        on_jax = system in ("jax", "matmul")
        peer = importlib.import_module("peerlib.ladder_" + ("jax" if on_jax else "torch"))
        where = options.models if on_jax else options.device
        return peer.prepare(network, system, precision == "bf16", where, alone(network.data.parent))

    words = [NETWORKS[name], "--data", network.data, f"--device={options.device}"]
    words += [f"--precision={precision}"]
    if options.models > 1:
        runs = network.data.parent / "runs"
        words = ["sweep", *words, f"--seeds={options.models}", "--checkpoint", runs]
    run_fusec(options.fusec, *words, "--steps=1")

    def measure() -> Figures:
        report = report_of(options.fusec, *words, "--epochs=2")
        losses = [run["test_loss"] or math.inf for run in report.get("runs", [report])]
        return {"step_us": report["step_us"], "loss": statistics.fmean(losses)}

    return measure


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    options = parse_arguments(parser, words)
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", OMP_NUM_THREADS="1")
    os.environ.update(JAX_PLATFORMS=options.device, TORCHINDUCTOR_COMPILE_THREADS="3")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        networks = load_networks(options, Path(folder))
        cases = {
            (name, system): partial(prepare, options, name, network, system)
            for name, network in networks.items()
            for system in options.systems
        }
        for (name, system), row in take_turns(cases, options.patience):
            # A step that skipped a kernel would be fast.
            if "failed" not in row and not row["loss"] < math.log(10):
                row = {"failed": f"it does not learn: its loss is {row['loss']:.3f}"}
            flops = networks[name].flops()
            rows.append({"network": name, "system": system, "flops": flops, **row})
            outcome = row.get("failed") or (
                f"{row['step_us']:9.1f} us {flops / row['step_us'] / 1e6:6.1f} TFLOP/s  "
                f"loss {row['loss']:.3f}"
            )
            print(f"{name:11} {system:13} {outcome}", flush=True)
            if options.json:
                report = {"format_version": 1, "models": options.models, "cases": rows}
                options.json.write_text(json.dumps(report, indent=1) + "\n")
    for name in networks:
        timed = [row for row in rows if row["network"] == name and "failed" not in row]
        ours, peers = (
            [row["step_us"] for row in timed if row["system"].startswith("fusec") == own]
            for own in (True, False)
        )
        if ours and peers:
            print(f"{name}: fusec is {min(peers) / min(ours):.2f} times as fast as the best peer")
    return any("failed" in row for row in rows)

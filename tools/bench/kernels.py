"""Times the six kernels of models/kernels/classics.cnn in fusec, JAX, PyTorch, CuPy and Numba.

    compare.py kernels                                  # each at three sizes
    compare.py kernels forces stencil:512,8192 --systems fusec,jax

`eager` is PyTorch, and `compile` is that under torch.compile.
"""

import argparse
import importlib
import json
import math
import os
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from peerlib.classics import SIZES, Problem
from peerlib.interval import STUDENT_T, estimate, time_text
from peerlib.markdown import print_table
from peerlib.program import add_program_option, report_of
from peerlib.source_lines import lines_of
from peerlib.turns import Figures, take_turns

HERE = Path(__file__).resolve().parent
SOURCES = {
    "fusec": HERE.parents[1] / "models/kernels/classics.cnn",
    "jax": HERE / "peerlib/classics_jax.py",
    "eager": HERE / "peerlib/classics_torch.py",
    "compile": HERE / "peerlib/classics_torch.py",
    "cupy": HERE / "peerlib/classics_cupy.py",
    "numba": HERE / "peerlib/classics_numba.py",
}
COLUMNS = {
    "fusec": ["fusec"],
    "JAX": ["jax"],
    "PyTorch": ["eager", "compile"],
    "CuPy": ["cupy"],
    "Numba": ["numba"],
}
# torch.compile would call the same cuBLAS for these.
LIBRARY_CALLS = ("matrix_product", "contraction")
FUSEC_SHAPES = {
    "monte_carlo_pi": "{0}x{0}",
    "forces": "1x3x{0}x1",
    "stencil": "1x1x{0}x{0}",
    "matrix_product": "1x1x{0}x{0}",
    "outer_product": "1x{0}",
    "contraction": "1x{0}x{0}x{0}",
}


def problems_named(word: str) -> list[Problem]:
    kernel, _, listed = word.partition(":")
    sizes = listed.split(",") if listed else []
    if kernel not in SIZES:
        raise argparse.ArgumentTypeError(f"there is no kernel {kernel}")
    if not all(size.isdecimal() and int(size) >= 3 for size in sizes):
        raise argparse.ArgumentTypeError("sizes are whole numbers of at least 3")
    return [Problem(kernel, size) for size in sorted(map(int, sizes)) or SIZES[kernel]]


def parse_arguments(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    add = parser.add_argument
    names = f"of {', '.join(SIZES)}"
    add("kernels", nargs="*", type=problems_named, metavar="KERNEL[:SIZE,...]", help=names)
    add("--systems", default=",".join(SOURCES), help="default: %(default)s")
    add("--repeats", type=int, choices=STUDENT_T, default=3, help="runs of fusec time; default: 3")
    add("--clock", choices=["device", "host"], default="device", help="for the peers")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only checks this script")
    add("--patience", type=float, default=120, help="seconds for compiling")
    add("--json", type=Path, help="where to write the results")
    add_program_option(parser)
    options = parser.parse_args(words)
    options.kernels = options.kernels or list(map(problems_named, SIZES))
    options.systems = options.systems.split(",")
    if not set(options.systems) <= set(SOURCES):
        parser.error(f"a system is one of {', '.join(SOURCES)}")
    if options.device == "cpu":
        options.clock = "host"
    return options


def prepare_fusec(options: argparse.Namespace, problem: Problem) -> Callable[[], Figures]:
    # The backward pass of a detached x only writes zeros.
    call = f"{problem.kernel}({', '.join('detach(x)' for _ in problem.arguments(None))})"
    words = ["time", call, "--defs", SOURCES["fusec"], f"--device={options.device}"]
    words += ["--shape", FUSEC_SHAPES[problem.kernel].format(problem.size), "--precision=f32"]

    def measure() -> Figures:
        reports = [report_of(options.fusec, *words) for _ in range(options.repeats)]
        gradients = 4 * sum(map(math.prod, problem.shapes()))
        memory = reports[0]["peak_device_bytes"] - gradients
        return estimate([report["forward"]["us"] for report in reports]) | {"bytes": memory}

    report_of(options.fusec, *words)  # This fills the cache of compiled code.
    return measure


def prepare_peer(
    options: argparse.Namespace, system: str, problem: Problem, checked: bool
) -> Callable[[], Figures]:
    timer = importlib.import_module("peerlib.kernel_timer")
    load = importlib.import_module(f"peerlib.{SOURCES[system].stem}").load
    loaded = (partial(load, compiled=True) if system == "compile" else load)(
        problem, options.device
    )
    if checked:
        problem.check(loaded.result)
    if options.clock == "device":
        timer.start_profiler()

    def measure() -> Figures:
        on_host = estimate(timer.host_rounds(loaded))
        times = estimate(timer.device_rounds(loaded)) if options.clock == "device" else on_host
        memory = 4 * math.prod(problem.shapes()[0]) + loaded.working_bytes
        return times | {"host_us": on_host["us"], "bytes": memory, "checked": checked}

    return measure


def failure(error: BaseException) -> Figures:
    if isinstance(error, SystemExit):
        return {"failed": "see its error above"}
    traceback.print_exception(error)
    return {"failed": f"{type(error).__name__}: {error}"}


def prepare(
    options: argparse.Namespace, system: str, kernels: list[list[Problem]]
) -> Callable[[], Figures]:
    """A kernel that fails at one size is not tried at the larger ones."""
    timers = {}
    rows: dict[Problem, Figures] = {}
    for problems in kernels:
        try:
            for problem in problems:
                if system == "fusec":
                    timers[problem] = prepare_fusec(options, problem)
                else:
                    timers[problem] = prepare_peer(options, system, problem, problem is problems[0])
        except (Exception, SystemExit) as error:
            rows |= dict.fromkeys(set(problems) - set(timers), failure(error))

    def measure() -> Figures:
        for problem, timer in timers.items():
            try:
                rows[problem] = timer()
            except (Exception, SystemExit) as error:
                rows[problem] = failure(error)
        return {"rows": rows}

    return measure


def processes(options: argparse.Namespace) -> list[tuple[str, list[list[Problem]]]]:
    """A system that compiles slowly gets a process for each kernel. Starting one is slow too."""
    shares = []
    for system in options.systems:
        kernels = options.kernels
        if system == "compile":
            kernels = [sizes for sizes in kernels if sizes[0].kernel not in LIBRARY_CALLS]
        if system in ("fusec", "jax", "compile"):
            shares += [(system, [sizes]) for sizes in kernels]
        else:
            shares.append((system, kernels))
    return shares


def print_tables(kernels: list[list[Problem]], rows: list[Figures]) -> None:
    def best(problem: Problem) -> list[Figures | None]:
        own = [row for row in rows if Problem(row["kernel"], row["size"]) == problem]
        columns = ([row for row in own if row["system"] in names] for names in COLUMNS.values())
        return [min(one, key=lambda row: row.get("us", math.inf), default=None) for one in columns]

    def time_cell(row: Figures) -> str:
        return time_text(row) + ("\\*" if row["system"] == "compile" else "")

    def cost_cell(row: Figures) -> str:
        memory = "failed" if "failed" in row else f"{row['bytes'] / 2**20:,.1f}"
        return f"{memory} / {row['lines']}"

    def line(problem: Problem, cell: Callable[[Figures], str]) -> list[str]:
        cells = [cell(row) if row else "" for row in best(problem)]
        return [f"`{problem.kernel}`", str(problem.size), *cells]

    times = [line(problem, time_cell) for problems in kernels for problem in problems]
    print_table(["µs", "n", *COLUMNS], times)
    print("\n\\* Under `torch.compile`.")
    print_table(["MiB / lines", "n", *COLUMNS], [line(sizes[-1], cost_cell) for sizes in kernels])


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    options = parse_arguments(parser, words)
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_PLATFORMS=options.device)
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    os.environ.update(NVIDIA_TF32_OVERRIDE="0", NUMBA_CUDA_LOW_OCCUPANCY_WARNINGS="0")
    if options.device == "cpu":
        os.environ.update(NUMBA_ENABLE_CUDASIM="1")
    shares, rows = processes(options), []
    cases = {index: partial(prepare, options, *share) for index, share in enumerate(shares)}
    for index, outcome in take_turns(cases, options.patience):
        system, kernels = shares[index]
        for problem in (problem for problems in kernels for problem in problems):
            row = outcome["rows"][problem] if "rows" in outcome else outcome
            lines = lines_of(problem.kernel, SOURCES[system])
            rows.append({**vars(problem), "system": system, "lines": lines, **row})
            result = row.get("failed") or f"{time_text(row)} us"
            print(f"{problem.kernel:14} {problem.size:5} {system:7} {result}", flush=True)
        if options.json:
            report = {"format_version": 1, "device": options.device, "clock": options.clock}
            options.json.write_text(json.dumps(report | {"cases": rows}, indent=1) + "\n")
    print_tables(options.kernels, rows)
    return any("failed" in row for row in rows)

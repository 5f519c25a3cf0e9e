"""Times PyTorch and JAX on the networks of a fusion study, and adds them to its JSON and page.

    compare.py study study.json --html study.html                # after fusec bench --json
    compare.py study models/sprint.cnn --json s.json --peers jax # runs fusec bench first

With a model, other options go to fusec bench.
By default JAX runs every configuration, and the others each mode at the study's own size.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from peerlib.program import add_program_option, run_fusec
from peerlib.worker import Job, Setting, framework_of, serve

PEERS = ["jax", "eager", "graph", "compile", "triton"]
AXES = ["mode", "batch", "channels"]


def parse_arguments(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    add = parser.add_argument
    add("study", type=Path, help="the JSON of fusec bench, or a .cnn file")
    add("--peers", default=",".join(PEERS), help="default: %(default)s")
    for axis in AXES:
        add(f"--{axis}", metavar="LIST", help="only these values, or 'all' of the study's")
    add("--json", type=Path, help="where to write the study (default: in place)")
    for form in ("html", "csv", "svg"):
        add(f"--{form}", help="as for fusec bench")
    add("--jobs", type=int, help="compilations at once (default: a core each; torch.compile: 4)")
    add("--steps", type=int, help="in each timed round (default: by peer, network and device)")
    add_program_option(parser)
    options, options_of_bench = parser.parse_known_args(words)
    options.bench = options_of_bench
    options.peers = options.peers.split(",")
    if unknown := set(options.peers) - set(PEERS):
        parser.error(f"--peers takes {', '.join(PEERS)}, not {', '.join(sorted(unknown))}")
    for peer in options.peers:
        for package in (framework_of(peer), *({peer} & {"triton"})):
            if not importlib.util.find_spec(package):
                parser.error(f"'{peer}' needs 'pip install {package}'; or leave it out of --peers")
    if options.study.suffix == ".cnn" and not options.json:
        parser.error("a model needs --json, for the study that is made of it")
    if options.study.suffix != ".cnn" and options.bench:
        parser.error(f"unrecognized arguments: {' '.join(options.bench)}")
    if any(value is not None and value < 1 for value in (options.jobs, options.steps)):
        parser.error("--jobs and --steps must be at least 1")
    options.json = options.json or options.study
    return options


def load_study(options: argparse.Namespace) -> Any:
    path = options.study
    if path.suffix == ".cnn":
        given = {axis: getattr(options, axis) for axis in AXES}
        chosen = [f"--{axis}={value}" for axis, value in given.items() if value and value != "all"]
        run_fusec(options.fusec, "bench", path, *chosen, *options.bench, "--json", options.json)
        path = options.json
    run_fusec(options.fusec, "bench", "--from", path)  # Checks the format.
    return json.loads(path.read_text(encoding="utf-8"))


def choose_jobs(study: Any, peer: str, options: argparse.Namespace) -> list[Job]:
    def wanted(run: Any, axis: str) -> bool:
        if given := getattr(options, axis):
            return given == "all" or str(run[axis]) in given.split(",")
        return axis == "mode" or peer == "jax" or run[axis] == study[axis]

    trained = {run["mode"]: run for run in study["runs"] if run["epochs"] > 0}
    jobs = {}
    for run in study["runs"]:
        if all(wanted(run, axis) for axis in AXES):
            own = trained.get(run["mode"], {"epochs": 0, "test_accuracy": 0})
            key = (run["mode"], run["batch"], run["channels"])
            jobs[key] = Job(peer, *key, run["arguments"], own["epochs"], own["test_accuracy"])
    if not jobs:
        sys.exit("error: the study has no configuration with this --mode, --batch and --channels")
    return list(jobs.values())


def run_jobs(jobs: list[Job], setting: Setting, processes: int) -> Iterator[Any]:
    """All workers compile at once. Then each has the machine to itself while it is timed."""
    context, workers = multiprocessing.get_context("spawn"), []
    for index in range(min(processes, len(jobs))):
        share = jobs[index::processes]
        ours, theirs = context.Pipe()
        process = context.Process(target=serve, args=(theirs, share, setting))
        process.start()
        theirs.close()
        workers.append((process, ours, share))
    try:
        for _, pipe, _ in workers:
            pipe.poll(None)
        for process, pipe, share in workers:
            try:
                pipe.recv()
                pipe.send("go")
                while True:
                    job, result = pipe.recv()
                    share = [other for other in share if other != job]
                    yield result
            except (EOFError, OSError):
                process.join()
            for job in share:
                yield job.result(error=f"its process ended with status {process.exitcode}")
    finally:
        for process, _, _ in workers:
            process.kill()


def record(study: Any, result: Any, path: Path) -> None:
    """Saves after each result, so that an interrupted run keeps what it has."""
    keys = ["system", *AXES]
    others = [old for old in study["peers"] if any(old[key] != result[key] for key in keys)]
    study["peers"] = [*others, result]
    staged = path.with_name(path.name + ".partial")
    staged.write_text(json.dumps(study, indent=1) + "\n", encoding="utf-8")
    staged.replace(path)
    outcome = result["error"] or (
        f"{statistics.median(result['step_rounds_us']):.1f} us, "
        f"accuracy {result['test_accuracy']:.1%}, compiled in {result['compile_s']:.1f} s"
    )
    print(*(result[key] for key in keys), outcome, file=sys.stderr, flush=True)


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    options = parse_arguments(parser, words)
    study = load_study(options)
    on_gpu, cores, failed = study["device"] == "cuda", len(os.sched_getaffinity(0)), False
    with tempfile.TemporaryDirectory() as folder:
        run_fusec(
            options.fusec, "bench", study["model"], *study["data_arguments"], "--save-data", folder
        )
        for peer in options.peers:
            interpreted = peer == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
            if peer in ("graph", "triton") and not on_gpu and not interpreted:
                print(f"note: '{peer}' needs a GPU, and is left out", file=sys.stderr)
                continue
            start, at_once = time.perf_counter(), options.jobs or cores
            threads = at_once if peer == "jax" else 1
            processes = options.jobs or min(cores, 4) if peer == "compile" else 1
            setting = Setting(options.fusec, study["model"], folder, on_gpu, options.steps, threads)
            for result in run_jobs(choose_jobs(study, peer, options), setting, processes):
                record(study, result, options.json)
                failed |= bool(result["error"])
            print(f"{peer} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    forms = {form: getattr(options, form) for form in ("html", "csv", "svg")}
    source = options.json if options.json.exists() else options.study
    run_fusec(
        options.fusec,
        "bench",
        "--from",
        source,
        *(f"--{k}={v}" for k, v in forms.items() if v),
        quiet=False,
    )
    return int(failed)

"""Runs the fusec command."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def found(program: str) -> str:
    if not shutil.which(program):
        raise argparse.ArgumentTypeError(f"{program} was not found; build it, or give its path")
    return program


def add_program_option(parser: argparse.ArgumentParser) -> None:
    built = Path(__file__).resolve().parents[3] / "build/bin/fusec"
    default = str(built) if built.exists() else "fusec"
    parser.add_argument("--fusec", type=found, default=default, help="default: %(default)s")


def run_fusec(program: str, *words: Any, quiet: bool = True) -> None:
    command = [program, *map(str, words)]
    if subprocess.run(command, stdout=subprocess.DEVNULL if quiet else None).returncode != 0:
        sys.exit(1)  # It has said why.


def report_of(program: str, *words: Any, option: str = "--json") -> Any:
    """The JSON that a command writes to the file after `option`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        run_fusec(program, *words, option, path)
        return json.loads(path.read_bytes())

#!/usr/bin/env python3
"""Runs clang-tidy on each of the project's C++ files that has changed since it last passed."""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusec-tidy"
TIDY = [
    "clang-tidy",
    f"-p={BUILD}",
    "--quiet",
    "--extra-arg=-Wno-everything",  # Warnings are the compiler's business.
    f"--extra-arg-before=-isystem{BUILD}/clang",  # LLVM's headers that CMake mends for Clang.
]
INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


def with_headers(source: Path) -> list[Path]:
    """The file, and the project's headers that it includes directly or not."""
    files = [source]
    for file in files:
        for name in INCLUDE.findall(file.read_text(encoding="utf-8")):
            if (ROOT / name).exists() and ROOT / name not in files:
                files.append(ROOT / name)
    return files


def passes(source: Path, version: bytes) -> bool:
    """Whether clang-tidy accepts the file. Prints its findings."""
    inputs = [version, *(file.read_bytes() for file in with_headers(source))]
    inputs.append((ROOT / ".clang-tidy").read_bytes())
    stamp = PASSED / hashlib.sha256(b"\0".join(inputs)).hexdigest()
    if stamp.exists():
        return True
    command = [*TIDY, str(source)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode == 0:
        stamp.touch()
    else:
        print(run.stdout + run.stderr, flush=True)
    return run.returncode == 0


def main() -> int:
    """Checks the files named on the command line, or all that the build compiles."""
    commands = json.loads((BUILD / "compile_commands.json").read_text(encoding="utf-8"))
    compiled = {Path(entry["file"]).resolve() for entry in commands}
    sources = [Path(name).resolve() for name in sys.argv[1:]] or sorted(
        file for file in compiled if ROOT in file.parents and BUILD not in file.parents
    )
    version = subprocess.check_output(["clang-tidy", "--version"])
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda source: passes(source, version), sources))
    print(f"clang-tidy accepts {sum(results)} of {len(results)} files")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

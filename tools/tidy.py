#!/usr/bin/env python3
"""Runs clang-tidy on each of the project's C++ files that has changed since it last passed.

Most of clang-tidy's time goes to the libraries' headers, so it reads a folder's files as one.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
CONFIG = ROOT / ".clang-tidy"
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusec-tidy"
TIDY = [
    "clang-tidy",
    f"--config-file={CONFIG}",
    "--quiet",
    "--extra-arg=-Wno-everything",  # Warnings are the compiler's business.
    f"--extra-arg-before=-isystem{BUILD}/clang",  # LLVM's headers that CMake mends for Clang.
]
INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
FUZZER = "LLVMFuzzerTestOneInput"  # Each file of test/fuzz defines it.

Flags = tuple[str, ...]


def includes(file: Path) -> list[Path]:
    """The project's files that this one names in an #include."""
    names = INCLUDE.findall(file.read_text(encoding="utf-8"))
    return [ROOT / name for name in names if (ROOT / name).exists()]


def flags_by_source() -> dict[Path, Flags]:
    """What the program's and the wheel's builds compile, and the tests that are built apart."""
    flags = {}
    for folder in (ROOT / "build-wheel", BUILD):
        database = folder / "compile_commands.json"
        for entry in json.loads(database.read_bytes()) if database.exists() else []:
            file, words = Path(entry["file"]), shlex.split(entry["command"])
            for source in includes(file) if file.parent.name == "Unity" else [file]:
                flags[source.resolve()] = tuple(words[1 : words.index("-o")])
    for name in ("test/fuzz", "test/install"):
        flags |= dict.fromkeys((ROOT / name).glob("*.cpp"), flags[ROOT / "ir/support/Expr.cpp"])
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "*.cpp"]
    own = [ROOT / name for name in subprocess.check_output(command, cwd=ROOT, text=True).split()]
    if unbuilt := [str(file.relative_to(ROOT)) for file in own if file not in flags]:
        print(f"clang-tidy skips what no build here compiles: {', '.join(unbuilt)}")
    return {file: flags[file] for file in own if file in flags}


def stamp_of(source: Path, version: bytes) -> Path:
    """Exists once the file has passed, with the project's headers that it includes as they are."""
    files = [source]
    for file in files:
        files.extend(header for header in includes(file) if header not in files)
    inputs = [version, *(file.read_bytes() for file in [CONFIG, *files])]
    return PASSED / hashlib.sha256(b"\0".join(inputs)).hexdigest()


def accepts(sources: list[Path], flags: Flags) -> bool:
    """Whether clang-tidy accepts all of the files. Prints its findings."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".cpp") as whole:
        for number, source in enumerate(sources):
            whole.write(f"#define {FUZZER} fuzzer{number} // NOLINT\n")
            whole.write(f'#include "{source}"\n#undef {FUZZER}\n')
        whole.flush()
        command = [*TIDY, whole.name, "--", *flags]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        print(run.stdout + run.stderr, flush=True)
    return run.returncode == 0


def main() -> int:
    """Checks the files named on the command line, or all."""
    flags = flags_by_source()
    sources = [Path(name).resolve() for name in sys.argv[1:]] or sorted(flags)
    if unknown := [str(source) for source in sources if source not in flags]:
        sys.exit(f"no build here compiles {', '.join(unknown)}")
    version = subprocess.check_output(["clang-tidy", "--version"])
    stamps = {source: stamp_of(source, version) for source in sources}
    batches = defaultdict(list)
    for source in sources:
        if not stamps[source].exists():
            batches[source.parent, flags[source]].append(source)

    def check(batch: list[Path]) -> None:
        if accepts(batch, flags[batch[0]]):
            for source in batch:
                stamps[source].touch()

    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(check, sorted(batches.values(), key=len, reverse=True)))
    passed = sum(stamp.exists() for stamp in stamps.values())
    print(f"clang-tidy accepts {passed} of {len(stamps)} files")
    return 0 if passed == len(stamps) else 1


if __name__ == "__main__":
    sys.exit(main())

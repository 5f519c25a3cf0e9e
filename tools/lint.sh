#!/usr/bin/env bash
# Checks the format of all C++ and Python, and runs clang-tidy, ruff and mypy.
source "$(dirname "$0")/setup.sh"

install_packages git clang-tidy
# The format is pinned, because each release of a formatter lays some code out differently.
install_wheels clang-format==14.0.6 ruff==0.14.0 mypy==1.18.2
[[ -f build/compile_commands.json ]] || configure

files() { git ls-files -z --cached --others --exclude-standard "$@"; }

status=0
files '*.cpp' '*.h' | xargs -0 .venv/bin/clang-format --dry-run --Werror || status=1
.venv/bin/ruff check . || status=1
.venv/bin/ruff format --check . || status=1
files '*.py' ':!test/' | xargs -0 .venv/bin/mypy || status=1
python3 tools/tidy.py || status=1
exit $status

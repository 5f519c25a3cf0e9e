"""Counts the lines of a definition in a Python or .cnn file, with those that it uses."""

import ast
import re
from pathlib import Path

from .worker import count_lines


def definitions_in(path: Path) -> dict[str, str]:
    source = path.read_text()
    if path.suffix == ".cnn":
        return {found[1]: found[0] for found in re.finditer(r"(?ms)^def (\w+).*?^}", source)}
    definitions, lines = {}, source.splitlines()
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef):
            name, first = node.name, node.lineno - len(node.decorator_list)
        elif isinstance(node, ast.Assign):
            name, first = ast.unparse(node.targets[0]), node.lineno
        else:
            continue
        definitions[name] = "\n".join(lines[first - 1 : node.end_lineno])
    return definitions


def lines_of(name: str, path: Path) -> int:
    unused, pending, lines = definitions_in(path), [name], 0
    while pending:
        text = unused.pop(pending.pop(), "")
        lines += count_lines(text)
        pending += re.findall(r"\w+", re.sub("#.*", "", text))
    return lines

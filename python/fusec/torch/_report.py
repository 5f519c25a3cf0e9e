"""Tells which parts of a compiled function ran where, and why."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Part:
    where: str  # "fusec", "Inductor" or "eager".
    operators: int  # That compute; views and copies do not count.
    source: str  # Its first line.
    reasons: list[str]  # Why it is not fusec's.


@dataclass
class Report:
    """The parts in the order in which they ran."""

    parts: list[Part] = field(default_factory=list)

    def share(self, where: str = "fusec") -> float:
        """Of the operators, from 0 to 1."""
        total = sum(part.operators for part in self.parts)
        return sum(part.operators for part in self.parts if part.where == where) / max(total, 1)

    def __str__(self) -> str:
        places = dict.fromkeys(part.where for part in self.parts)
        shares = ", ".join(f"{self.share(where):.0%} {where}" for where in places)
        lines = [f"operators: {shares}" if places else 'nothing ran under backend="fusec"']
        for part in self.parts:
            lines.append(f"{part.where:8} {part.operators:5}  {part.source}".rstrip())
            lines += [f"{'':16}because of {reason}" for reason in part.reasons]
        return "\n".join(lines)


reports: list[Report] = []  # Those that are being made.


def recorded(runner: Callable[..., Any], part: Part) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        for report in reports:
            report.parts += [part] * bool(part.operators)
        return runner(*inputs)

    return run


def explain(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Calls what `torch.compile(..., backend="fusec")` gave, and tells where its operators ran."""
    reports.append(report := Report())
    try:
        compiled(*args, **kwargs)
    finally:
        reports.pop()
    return report

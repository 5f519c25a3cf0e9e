"""The tables of converters and of definitions, by the operators' names.

A name stands for all overloads and the form in place, "max.dim" for one overload, and
"prims::rev" for an operator of another namespace.
"""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# A converter takes the Model and then the operator's arguments, in the order of its schema. It may
# return NotImplemented, and the operator is then decomposed.
CONVERTERS: dict[str, Callable[..., Any]] = {}
# A definition takes those arguments as tensors, and calls other operators.
DEFINITIONS: dict[str, Callable[..., Any]] = {}
# The operators whose results are elements of their operands.
SELECTING: set[str] = set()


def converts(*operators: str) -> Callable[[F], F]:
    def register(converter: F) -> F:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register


def selects(*operators: str) -> Callable[[F], F]:
    SELECTING.update(operators)
    return converts(*operators)


def defines(*operators: str) -> Callable[[F], F]:
    def register(definition: F) -> F:
        DEFINITIONS.update(dict.fromkeys(operators, definition))
        return definition

    return register


def name_of(op: Any) -> str:
    name = op._schema.name.removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


def key_in(table: Any, op: Any) -> str:
    """The operator's name in the table, or ""."""
    names = f"{name_of(op)}.{op._overloadname}", name_of(op)
    return next((name for name in names if name in table), "")

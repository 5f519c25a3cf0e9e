"""Python's values as the text of a model's constants."""

import json
from collections.abc import Mapping, Sequence

import numpy as np

Constants = Mapping[str, float | str | Sequence[int]]


def value_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(np.asarray(value).tolist())


def constant_texts(constants: Constants | None) -> dict[str, str]:
    return {name: value_text(value) for name, value in (constants or {}).items()}

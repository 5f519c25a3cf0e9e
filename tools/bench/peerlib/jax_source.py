"""From the JSON of a fusec model to the source of `init` and `forward` in JAX.

Every tensor has the four axes n, c, h and w, with size 1 for those that it lacks.
"""

from collections import Counter
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

FORMULAS = {
    "add": "({} + {})",
    "sub": "({} - {})",
    "mul": "({} * {})",
    "div": "({} / {})",
    "neg": "(-{})",
    "pow": "jnp.power({}, {})",
    "max": "jnp.maximum({}, {})",
    "min": "jnp.minimum({}, {})",
    "less": "(jnp.less({}, {}) * 1.0)",
    "less_equal": "(jnp.less_equal({}, {}) * 1.0)",
    "where": "jnp.where({} != 0, {}, {})",
    "if_training": "({} if training else {})",
    **{name: f"jnp.{name}({{}})" for name in ("exp", "log", "sqrt", "abs", "tanh")},
    **{name: f"jax.lax.{name}({{}})" for name in ("rsqrt", "erf")},
    **{name: f"jax.nn.{name}({{}})" for name in ("sigmoid", "softplus", "relu", "gelu", "swish")},
    "layernorm": "(jax.nn.standardize({}, (1, 2, 3), epsilon={eps}) * {} + {})",
    "flatten": "{}.reshape(len(images), -1, 1, 1)",
    "softmax": "{}[:, :, 0, 0]",
    "maxpool2d": "max_pool({}, {kernel}, {stride}, {padding})",
    "avgpool2d": "mean_pool({}, {kernel}, {stride}, {padding})",
}
# The definitions for which JAX has a function of its own, and their parameters.
NATIVE = {
    **{
        name: []
        for name in ("relu", "gelu", "swish", "maxpool2d", "avgpool2d", "flatten", "dropout")
    },
    **{name: ["weight", "bias"] for name in ("layernorm", "conv2d", "linear")},
}


@dataclass
class Node:
    op: str
    inputs: list[str]
    attributes: dict[str, Any]
    shape: dict[str, int]
    stored: dict[str, Any] | None  # The role and the first values of a stored tensor.


def read_nodes(graph: Any) -> dict[str, Node]:
    def whole(value: Any) -> Any:
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return {
        node["name"]: Node(
            node["op"],
            [graph["nodes"][position]["name"] for position in node["inputs"]],
            {key: whole(value) for key, value in node["attributes"].items()} | node["words"],
            dict(zip(node["axes"], node["sizes"], strict=True)),
            node.get("stored"),
        )
        for node in graph["nodes"]
    }


class Translation:
    def __init__(self, model: Any) -> None:
        """Takes what `fusec export --to json` writes."""
        recipe, expanded = model["recipe"], model["expanded"]
        if recipe["optimizer"] not in ("sgd", "adam", "adamw") or not recipe["plain"]:
            raise ValueError(f"'{recipe['text']}' has no translation to JAX")
        self.nodes, written = read_nodes(expanded), read_nodes(model["graph"])
        names = list(self.nodes)
        for name, call in written.items():
            if call.op in NATIVE:
                parameters = (f"{name}.{parameter}" for parameter in NATIVE[call.op])
                call.inputs += [parameter for parameter in parameters if parameter in self.nodes]
                self.nodes[name] = call
        # A call that changes nothing has no node of its own in the expansion.
        order = TopologicalSorter({name: node.inputs for name, node in self.nodes.items()})
        self.nodes = {name: self.nodes[name] for name in order.static_order()}
        self.operators = set(written)
        self.updates = {names[one["target"]]: names[one["value"]] for one in expanded["updates"]}
        self.output = names[expanded["result"]]
        self.input = next(node for node in self.nodes.values() if node.op == "input")

        self.optimizer, self.scheduled = recipe["optimizer"], recipe["schedule"] != "constant()"
        self.recipe = recipe["settings"] | {"label_smoothing": recipe["label_smoothing"]}
        self.layers = sum(node.op in ("conv2d", "linear") for node in self.nodes.values())

    def source(self) -> str:
        uses = Counter([self.output, *self.updates.values()])
        for name, node in reversed(self.nodes.items()):
            if uses[name] or node.op == "stored":
                uses.update(node.inputs)
        init, forward = [], []
        code: dict[str, str] = {}
        for index, (name, node) in enumerate(self.nodes.items()):
            if node.op == "stored":
                init.append(self.declaration(name, node))
            if not uses[name]:
                continue
            code[name] = self.expression(name, node, [code[other] for other in node.inputs], index)
            if node.inputs and (uses[name] > 1 or name in self.operators):
                forward.append(f"t{index} = {code[name]}")
                code[name] = f"t{index}"
        updates = ", ".join(f"{key!r}: {code[value]}" for key, value in self.updates.items())
        return "\n".join(
            [
                "def init(uniform, parameters, statistics):",
                *(f"    {line}" for line in init or ["pass"]),
                "def forward(tensors, images, training, key):",
                *(f"    {line}" for line in forward),
                f"    return {code[self.output]}, {{{updates}}}",
            ]
        )

    @staticmethod
    def declaration(name: str, node: Node) -> str:
        if not node.stored or node.stored["initializer"]:
            raise ValueError(f"the first values of '{name}' have no translation to JAX")
        fill, bound = node.stored["fill"], node.stored["bound"]
        shape = tuple(node.shape.values())
        if set(node.shape) <= set("nchw"):
            shape = tuple(node.shape.get(axis, 1) for axis in "nchw")
        owner = "parameters" if node.stored["role"] == "parameter" else "statistics"
        return f"{owner}[{name!r}] = uniform({shape}, {float(fill)}, {float(bound)})"

    def expression(self, name: str, node: Node, inputs: list[str], index: int) -> str:
        attributes = node.attributes
        if any(
            isinstance(attributes.get(key), list) for key in ("kernel", "stride", "padding")
        ) or attributes.keys() & {
            "dilation",
            "padding_mode",
            "ceil_mode",
            "count_include_pad",
        }:
            raise ValueError(f"the window of '{name}' has no translation to JAX")
        if node.op in FORMULAS:
            return FORMULAS[node.op].format(*inputs, **attributes)
        if node.op == "input":
            return "images"
        if node.op == "constant":
            return f"float('{attributes['value']}')"
        if node.op == "stored":
            return f"tensors[{name!r}]"
        if node.op == "dropout":
            return f"dropout({inputs[0]}, {attributes['p']}, training, key, {index})"
        if node.op in ("sum", "mean", "var", "count"):
            axes = tuple("nchw".index(axis) for axis in attributes["over"])
            return f"reduce({node.op!r}, {inputs[0]}, {axes}, {attributes['groups']})"
        if node.op == "conv2d":
            window = "{stride}, {padding}, {groups}".format(**attributes)
            return f"({' + '.join([f'conv({inputs[0]}, {inputs[1]}, {window})', *inputs[2:]])})"
        if node.op == "linear":
            return f"({' + '.join([f'linear({inputs[0]}, {inputs[1]})', *inputs[2:]])})"
        raise ValueError(f"'{node.op}' has no translation to JAX")

"""From the text of a fusec graph to the source of `init` and `forward` in JAX.

Every tensor has the four axes n, c, h and w, with size 1 for those that it lacks.
"""

import json
import re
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
    rest: list[str]  # The role and the storage of a stored tensor.


def read_value(text: str) -> Any:
    if text.startswith('"'):
        return text[1:-1]
    return float(text) if text.lstrip("-") in ("inf", "nan") else json.loads(text)


def read_attributes(text: str) -> dict[str, Any]:
    pairs = re.findall(r'(\w+)=("[^"]*"|\[.*?\]|[^,()]+)', text)
    return {key: read_value(value) for key, value in pairs}


def read_nodes(graph: str) -> dict[str, Node]:
    nodes = {}
    pattern = r"^%(\S+) = (?:call )?(\w+)\((.*)\) : \[(.*?)\](.*)$"
    for name, op, arguments, shape, rest in re.findall(pattern, graph, re.MULTILINE):
        inputs = re.findall(r"%([^,]+)", re.sub(r"\w+=.*", "", arguments))
        sizes = read_attributes(shape)
        nodes[name] = Node(op, inputs, read_attributes(arguments), sizes, rest.split())
    return nodes


class Translation:
    def __init__(self, graph: str, expanded: str) -> None:
        """Takes --dump-ir=graph and --dump-ir=expand."""
        if not expanded.startswith("graph 1\n"):
            raise ValueError("fusec printed a graph of an unknown version")
        self.nodes = read_nodes(expanded)
        for name, call in read_nodes(graph).items():
            if call.op in NATIVE:
                parameters = (f"{name}.{parameter}" for parameter in NATIVE[call.op])
                call.inputs += [parameter for parameter in parameters if parameter in self.nodes]
                self.nodes[name] = call
        # A call that changes nothing has no node of its own in the expansion.
        order = TopologicalSorter({name: node.inputs for name, node in self.nodes.items()})
        self.nodes = {name: self.nodes[name] for name in order.static_order()}
        self.operators = set(re.findall(r"^operator (\S+)", expanded, re.MULTILINE))
        self.updates = dict(re.findall(r"^update %(\S+) = %(\S+)", expanded, re.MULTILINE))
        self.output = re.findall(r"^output \S+ = %(\S+)", expanded, re.MULTILINE)[0]
        self.input = next(node for node in self.nodes.values() if node.op == "input")

        train = re.findall(r"^train optimizer=(\w+)\((.*)", expanded, re.MULTILINE)[0]
        self.optimizer, self.scheduled = train[0], "schedule=" in train[1]
        self.recipe = read_attributes(re.sub(r"schedule=[^,]*", "", train[1]))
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
        fill, bound = (node.rest[node.rest.index(word) + 1] for word in ("fill", "bound"))
        shape = tuple(node.shape.values())
        if set(node.shape) <= set("nchw"):
            shape = tuple(node.shape.get(axis, 1) for axis in "nchw")
        owner = "parameters" if node.rest[0] == "parameter" else "statistics"
        return f"{owner}[{name!r}] = uniform({shape}, {float(fill)}, {float(bound)})"

    def expression(self, name: str, node: Node, inputs: list[str], index: int) -> str:
        attributes = node.attributes
        if any(isinstance(value, list) for value in attributes.values()) or attributes.keys() & {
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

"""Turns an ONNX classifier into a model file and its weights."""

import math
import re
import shlex
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import elementwise
import layers
import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper
from values import Call, ModelFile, Pending, Tensor, Unsupported, require

OPERATORS = elementwise.OPERATORS | layers.OPERATORS
RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
# What the exporters call a constant that was no parameter.
GENERATED_NAME = re.compile(r"onnx::|.*/|val_\d|_v_\d|scalar_|permute|view|unsqueeze|const|\d+$")


@dataclass
class Imported:
    text: str
    weights: dict[str, np.ndarray]
    metadata: dict[str, str]


def describe(node: onnx.NodeProto) -> str:
    domain = "" if node.domain in ("", "ai.onnx") else node.domain + "."
    return f"node '{node.name or node.output[0]}' ({domain}{node.op_type})"


class Importer:
    """Nodes that do not depend on the image's pixels are computed here, with ONNX's reference."""

    def __init__(self, source: onnx.ModelProto, open_batch: int) -> None:
        """`open_batch` stands for the batch's size, where the file does not fix it."""
        self.graph, self.model = source.graph, ModelFile()
        self.opsets = {entry.domain: entry.version for entry in source.opset_import}
        self.opset = self.opsets.get("", 0)
        self.values: dict[str, Any] = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in self.graph.initializer
        }
        self.sources = {name: name for name in self.values if not GENERATED_NAME.match(name)}
        self.layer_weights: set[str] = set()
        self.notes: list[str] = []
        self.nodes = self.needed_nodes()
        self.readers: dict[str, list[Any]] = defaultdict(list)
        self.readers[self.graph.output[0].name].append(None)
        for node in self.nodes:
            for name in node.input if node.op_type != "Shape" else []:
                self.readers[name].append(node)
        self.image = self.read_input(open_batch)

    def needed_nodes(self) -> list[onnx.NodeProto]:
        """The first output is the model's. Any other may only be its softmax."""
        require(self.graph.output, "the graph has no output")
        first, *others = (output.name for output in self.graph.output)
        needed, nodes = {first}, []
        for node in reversed(self.graph.node):
            if node.op_type.endswith("Softmax") and node.input[0] == first:
                others = [name for name in others if name != node.output[0]]
            if needed.intersection(node.output):
                needed.update(filter(None, node.input))
                nodes.append(node)
        require(not others, f"a model has one output, but the graph also has {', '.join(others)}")
        return nodes[::-1]

    def read_input(self, open_batch: int) -> tuple[int, ...]:
        """Returns the shape of a sample."""
        inputs = [entry for entry in self.graph.input if entry.name not in self.values]
        require(len(inputs) == 1, f"a model has one input, but the graph has {len(inputs)}")
        name, kind = inputs[0].name, inputs[0].type.tensor_type
        require(kind.elem_type in FLOATS, f"the input '{name}' must be a tensor of floats")
        sizes = [max(dimension.dim_value, 0) for dimension in kind.shape.dim]
        require(2 <= len(sizes) <= 4, f"the input '{name}' must have 2 to 4 dimensions")
        require(all(sizes[1:]), f"only the first dimension of the input '{name}' may be left open")
        shape = (sizes[0] or open_batch, *sizes[1:])
        text = "sum(image, over=[w])" if len(shape) == 3 else "image"
        self.values[name] = Tensor(text, "nchw"[: len(shape)], shape)
        return (*shape[1:], 1) if len(shape) == 3 else shape[1:]

    def check_operators(self) -> None:
        varying = {name for name, value in self.values.items() if isinstance(value, Tensor)}
        unknown = []
        for node in self.nodes:
            is_standard = node.domain in ("", "ai.onnx")
            has_graph = any(attribute.HasField("g") for attribute in node.attribute)
            data = node.input[:1] if node.op_type == "CastLike" else node.input
            varies = varying.intersection(data) or node.op_type.startswith(RANDOM) or has_graph
            if is_standard and (node.op_type == "Shape" or not varies):
                continue
            varying.update(node.output)
            if not is_standard or node.op_type not in OPERATORS:
                unknown.append(f"{describe(node)}: this operator is not supported")
        require(not unknown, "\n  ".join(unknown))

    def fold(self, node: onnx.NodeProto) -> bool:
        inputs = {name: self.values[name] for name in node.input if name}
        if node.op_type in ("Shape", "CastLike"):  # They do not read their last input's values.
            last = inputs[node.input[-1]]
            dtype = getattr(last, "dtype", np.float32)
            inputs[node.input[-1]] = np.broadcast_to(np.zeros((), dtype), np.shape(last))
        if not all(isinstance(value, np.ndarray) for value in inputs.values()):
            return False
        if node.op_type == "Identity":
            results = list(inputs.values())
        elif node.op_type == "Constant" and node.attribute[0].name == "value":
            results = [numpy_helper.to_array(node.attribute[0].t)]
        else:
            from onnx.reference import ReferenceEvaluator  # Slow to load.

            results = list(ReferenceEvaluator(node, opsets=self.opsets).run(None, inputs))
        self.values.update(zip(node.output, map(np.asarray, results), strict=False))
        if node.input and node.input[0] in self.sources:
            self.sources[node.output[0]] = self.sources[node.input[0]]
        return True

    def note_layer(self, call: Call) -> None:
        self.model.has_layers = True
        if (name := call.node.input[1]) in self.layer_weights:
            self.notes.append(f"several layers share '{name}'; each now trains a copy of its own")
        self.layer_weights.add(name)

    def convert(self, node: onnx.NodeProto) -> None:
        call = Call(node, self)
        result = OPERATORS[node.op_type](call)
        for name, value in call.unread.items():
            raise Unsupported(f"the attribute {name}={value} is not supported")
        for name in node.output[1:]:
            require(not self.readers[name], f"its further output '{name}' is not supported")
        self.values[call.output] = result

    def run(self) -> str:
        """Returns the expression of the scores."""
        self.check_operators()
        # The constants come first, so that an operator can see those of the nodes after it.
        for only_constants in (True, False):
            for node in self.nodes:
                if node.output[0] in self.values or any(
                    n and n not in self.values for n in node.input
                ):
                    continue
                try:
                    if not self.fold(node) and not only_constants:
                        self.convert(node)
                except (
                    ValueError,
                    LookupError,
                    TypeError,
                    AttributeError,
                    ArithmeticError,
                    RuntimeError,
                ) as error:
                    cause = "" if isinstance(error, Unsupported) else "its inputs do not fit: "
                    raise Unsupported(f"{describe(node)}: {cause}{error}") from error
        result = self.values[self.graph.output[0].name]
        if isinstance(result, Pending) and result.kind == "probabilities":
            result = result.source
        require(isinstance(result, Tensor), "the output is not computed by a layer from the input")
        is_scores = "n" in result.axes and math.prod(result.shape) == result.size(
            "n"
        ) * result.size("c")
        require(
            is_scores, f"the output, of shape {list(result.shape)}, is not a score for each class"
        )
        return layers.flattened(result).text


def model_text(importer: Importer, scores: str, origin: str, weights_path: str) -> str:
    model = importer.model
    scaling = "".join(f", {key}={value}" for key, value in model.normalization.items())
    lines = {"image": f"input(shape={list(importer.image)}{scaling})", **model.lines}
    width = max(map(len, lines))
    load = "--load " + shlex.quote(weights_path)
    head = f"# Imported from {Path(origin).name!r}. For its weights: {load}"
    parts = [" ".join(head.splitlines())]
    parts += ["def " + name + "\n".join(text) for name, text in model.definitions.items()]
    body = "" if scaling else "# If the network expects normalized pixels, add mean= and std=.\n"
    body += "".join(f"{name:{width}} = {text}\n" for name, text in lines.items())
    parts.append(f"{body}output softmax({scores})")
    parts.append(
        "# ONNX does not say how to train.\ntrain optimizer=adam(lr=0.001), batch=64, epochs=1\n"
    )
    return "\n\n".join(parts)


def import_model(source: onnx.ModelProto, origin: str, weights_path: str) -> Imported:
    if source.functions:
        source = onnx.inliner.inline_local_functions(source)
    importer = Importer(source, open_batch=2)
    text = model_text(importer, importer.run(), origin, weights_path)
    if any(node.op_type == "Shape" for node in importer.nodes):
        other = Importer(source, open_batch=3)
        same = text == model_text(other, other.run(), origin, weights_path)
        require(same, "it computes with the size of the batch")
    for note in importer.notes:
        print("note:", note, file=sys.stderr)
    classes = {p.key: p.value for p in source.metadata_props if p.key.startswith("class.")}
    return Imported(text, importer.model.weights, classes)


def import_file(path: str, weights_path: str) -> Imported:
    try:
        source = onnx.load(path, format="protobuf")
        onnx.checker.check_model(source)
    except OSError as error:
        raise ValueError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"{path} is not a valid ONNX model: {str(error).strip()}") from error
    try:
        return import_model(source, path, weights_path)
    except Unsupported as error:
        raise ValueError(f"cannot import {path}:\n  {error}") from error

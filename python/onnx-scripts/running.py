"""Runs the graph that is being imported, to have something to compare the import with."""

import importlib.util
from typing import Any

import numpy as np
import onnx
from inputs import Declared, Input


def has_runtime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def random_values(source: Input, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    return np.asarray(random.random(shape) * (256 if source.dtype == np.uint8 else 1), source.dtype)


def evaluate(source: onnx.ModelProto, feeds: dict[str, Any], names: list[str]) -> list[np.ndarray]:
    """Any of the graph's values. Without ONNX Runtime, the slow reference computes them."""
    if not has_runtime():
        from onnx.reference import ReferenceEvaluator

        return list(ReferenceEvaluator(source).run(names, feeds))
    import onnxruntime

    copy = onnx.ModelProto()
    copy.CopyFrom(source)
    known = {output.name for output in source.graph.output}
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in {*names} - known)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(copy.SerializeToString(), options, providers)
    return list(session.run(names, feeds))


def keeps_samples_apart(source: onnx.ModelProto, inputs: list[Input], names: list[str]) -> bool:
    """Whether a batch of two gives the results of its samples, one after the other."""
    random = np.random.default_rng(0)
    feeds = {entry.name: random_values(entry, (2, *entry.shape[1:]), random) for entry in inputs}
    try:
        both, *each = (
            evaluate(source, {name: values[rows] for name, values in feeds.items()}, names)
            for rows in ([0, 1], [0], [1])
        )
    except Exception:  # The runtimes' errors have no common base.
        return False
    for together, *alone in zip(both, *each, strict=True):
        apart = np.concatenate(alone, axis=None)
        if together.size != apart.size:
            return False
        if not np.allclose(together.ravel(), apart, rtol=0, atol=1e-5 * abs(apart).max()):
            return False
    return True


def examples(
    source: onnx.ModelProto, inputs: list[Declared], names: list[str], is_binary: bool
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Random samples by their lines' names, the outputs by number, and how near is near enough."""
    random = np.random.default_rng(0)
    feeds = {x.source.name: random_values(x.source, x.shape, random) for x in inputs}
    tensors = {x.line: x.for_model(feeds[x.source.name]) for x in inputs}
    count = len(tensors[inputs[0].line])
    for index, values in enumerate(evaluate(source, feeds, names)):
        rows = values.reshape(count, -1)
        tensors[str(index)] = np.hstack([np.zeros_like(rows), rows]) if is_binary else rows
    half = onnx.TensorProto.FLOAT16
    types = [tensor.data_type for tensor in source.graph.initializer]
    types += [entry.type.tensor_type.elem_type for entry in source.graph.input]
    types += [item.i for node in source.graph.node for item in node.attribute if item.name == "to"]
    return tensors, {"tolerance": "0.05" if half in types else "0.001"}

"""fusec import, on what PyTorch's two exporters write and on ONNX's own node tests."""

import collections
import importlib
from pkgutil import iter_modules

import pytest

np = pytest.importorskip("numpy")
torch = pytest.importorskip("torch")
onnx = pytest.importorskip("onnx")
nn, F, helper = torch.nn, torch.nn.functional, onnx.helper

pytestmark = pytest.mark.filterwarnings("ignore")


class Zoo(nn.Module):
    """A little of ResNet, MobileNet, ConvNeXt and PyTorch's MNIST example."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1))
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 5, 2, 2, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
        )
        self.body = nn.Sequential(
            *(nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, padding="same", groups=8), nn.GroupNorm(2, 8)),
            *(nn.SiLU(), nn.ZeroPad2d(1), nn.Conv2d(8, 8, 3), nn.PReLU(8), nn.AvgPool2d(3, 1, 1)),
            *(nn.InstanceNorm2d(8), nn.Hardswish(), nn.LeakyReLU(0.2), nn.ReLU6(), nn.Mish()),
        )
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.mix = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU())
        self.gamma = nn.Parameter(torch.rand(8))
        self.head = nn.Sequential(
            nn.Linear(32, 6),
            nn.BatchNorm1d(6),
            nn.GELU("tanh"),
            nn.Dropout(),
            nn.Linear(6, 5, False),
        )

    def forward(self, x):
        x = self.stem((x - self.mean) / 0.25)
        x = x + self.body(x) * self.gate(x)
        x = x + (self.mix(x.permute(0, 2, 3, 1)) * self.gamma).permute(0, 3, 1, 2)
        x = F.avg_pool2d(x, 2)
        return F.log_softmax(self.head(x.view(x.size(0), -1)), dim=1)


def run_imported(exported, path, images, training=False):
    script = exported(path, "--load", path.with_suffix(".safetensors"))
    script.load_weights(model := script.Model().train(training))
    return model(images.reshape(-1, *script.INPUT_SHAPE)).detach()


@pytest.mark.parametrize("dynamo", [False, True])
def test_pytorch_exporters(fusec, exported, tmp_path, dynamo):
    if dynamo:
        pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    model, images = Zoo(), torch.rand(4, 3, 16, 16)
    model(images)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    options = {} if dynamo else {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    torch.onnx.export(model.eval(), (images[:1],), tmp_path / "zoo.onnx", dynamo=dynamo, **options)
    fusec("import", tmp_path / "zoo.onnx", "-o", tmp_path / "zoo.cnn")

    text = (tmp_path / "zoo.cnn").read_text()
    assert "= groupnorm(body_1, groups=2)" in text and "state bias[c]" in text
    logits = run_imported(exported, tmp_path / "zoo.cnn", images)
    torch.testing.assert_close(logits.log_softmax(1), model(images), rtol=1e-4, atol=1e-4)


def test_refusals_name_the_node(fusec, tmp_path):
    def refusal(*nodes):
        x, y = (helper.make_tensor_value_info(name, 1, [1, 1, 8, 8]) for name in "xy")
        weight = onnx.numpy_helper.from_array(np.ones((1, 1, 3, 3), "f"), "w")
        onnx.save(helper.make_model(helper.make_graph(nodes, "g", [x], [y], [weight])), path)
        return fusec("import", path, "-o", tmp_path / "net.cnn", status=1).stderr

    path = tmp_path / "net.onnx"
    text = refusal(helper.make_node("Conv", "xw", "y", "wide", dilations=[2, 2]))
    assert "node 'wide' (Conv): the attribute dilations=[2, 2] is not supported" in text
    text = refusal(helper.make_node("Sin", "x", "s", "a"), helper.make_node("Cos", "s", "y", "b"))
    assert "node 'a' (Sin)" in text and "node 'b' (Cos)" in text
    assert "is not a score for each class" in refusal(helper.make_node("Relu", "x", "y"))
    path.write_bytes(path.read_bytes()[:-9])
    assert "not a valid ONNX model" in fusec("import", path, "-o", tmp_path / "n", status=1).stderr
    assert list(tmp_path.iterdir()) == [path]


def node_tests(operators):
    """The package's float32 cases that consist of one of these operators."""
    package = importlib.import_module("onnx.backend.test.case.node")
    np.random.seed(0)
    # Importing a module makes its cases. Some of the other operators' take many seconds.
    modules = {entry.name.replace("_", ""): entry.name for entry in iter_modules(package.__path__)}
    for name in operators:
        importlib.import_module(f"{package.__name__}.{modules[name.lower()]}")
    for case in package._NodeTestCases:
        graph = case.model.graph
        arrays = [*case.data_sets[0][0][:1], case.data_sets[0][1][0]]
        is_float = getattr(arrays[0], "dtype", None) == np.float32
        if len(graph.node) == 1 and graph.node[0].op_type in operators and is_float:
            yield case


def as_classifier(case, is_elementwise):
    """With its other inputs as constants, a batch axis if it can, and its output flattened."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph = model.graph
    for entry, value in list(zip(graph.input, case.data_sets[0][0], strict=True))[1:]:
        graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), entry.name))
    dimensions = graph.input[0].type.tensor_type.shape.dim
    if is_elementwise and len(dimensions) < 4:
        dimensions.insert(0, onnx.TensorShapeProto.Dimension(dim_value=1))
    del graph.output[1:]
    if not graph.node[0].op_type.endswith("Softmax"):
        graph.node.append(helper.make_node("Flatten", [graph.output[0].name], ["scores"]))
        graph.output[0].name = "scores"
    return model


def test_node_tests(exported, root, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(root / "python/onnx-scripts")
    import from_onnx
    import weight_files

    passed, refused, wrong = [], collections.Counter(), []
    for case in node_tests(from_onnx.OPERATORS):
        op = case.model.graph.node[0].op_type
        if "training_dropout" in case.name and "zero_ratio" not in case.name:
            continue  # It expects NumPy's random numbers.
        try:
            model = as_classifier(case, op in from_onnx.elementwise.OPERATORS)
            imported = from_onnx.import_model(model, case.name, "")
        except from_onnx.Unsupported as error:
            refused[str(error).rpartition("): ")[2]] += 1
            continue
        path = tmp_path / f"{case.name}.cnn"
        path.write_text(imported.text)
        weight_files.write(path.with_suffix(".safetensors"), imported.weights, {})
        (images, *_), (expected, *_) = case.data_sets[0]
        got = run_imported(exported, path, torch.tensor(images), "training_mode" in case.name)
        last = {"Softmax": F.softmax, "LogSoftmax": F.log_softmax}
        got = last.get(op, lambda x, _: x)(got, 1).numpy()
        close = np.allclose(got.reshape(expected.shape), expected, case.rtol, 1e-5, equal_nan=True)
        (passed if close else wrong).append(case.name)
    print(f"onnx {onnx.__version__}: {len(passed)} passed, {refused.total()} refused")
    print(*(f"{count:4} {reason}" for reason, count in refused.most_common()), sep="\n")
    assert not wrong
    assert len(passed) >= 170

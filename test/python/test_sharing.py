"""`share` makes one layer's weights serve two lines, as calling a module twice does."""

import pytest

torch = pytest.importorskip("torch")
load_file = pytest.importorskip("safetensors.torch").load_file
F = torch.nn.functional

MODEL = """
def tower(x) {
  conv = conv2d(x, 3, 2, bias=false)
  norm = batchnorm(conv)
  return flatten(relu(norm))
}
image = input(shape=[2, 3, 3])
left = tower(image)
right = tower(image * image)
share right with left
fc = linear(left - right, features=2)
output softmax(fc)
train optimizer=sgd(lr=0.1), batch=4
"""


class Twin(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = {"conv": torch.nn.Conv2d(2, 3, 2, bias=False), "norm": torch.nn.BatchNorm2d(3)}
        self.left, self.fc = torch.nn.ModuleDict(layers), torch.nn.Linear(12, 2)

    def forward(self, x):
        left, right = (self.left.norm(self.left.conv(v)).relu().flatten(1) for v in (x, x * x))
        return self.fc(left - right)

    def weights(self):
        return {key: w.clone() for key, w in self.state_dict().items() if w.is_floating_point()}


def train(module, x, y):
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for images, labels in zip(x.split(4), y.split(4), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(module(images), labels).backward()
        optimizer.step()


def test_two_towers_train_and_export_as_one_module(trained, exported, fusec, tmp_path):
    torch.manual_seed(0)
    twin, x, y = Twin(), torch.rand(7, 2, 3, 3), torch.arange(7) % 2
    arrays = {"x_train": x, "y_train": y, "x_test": x, "y_test": y}
    got, report = trained(MODEL, arrays, twin.weights())
    train(twin, x, y)
    torch.testing.assert_close(got, twin.weights(), check_dtype=False)
    assert report["test_loss"] == pytest.approx(F.cross_entropy(twin.eval()(x), y).item(), rel=1e-5)

    script = exported(MODEL)
    module = script.Model()
    script.load_weights(module, tmp_path / "start")
    train(module, x, y)
    script.save_weights(module, tmp_path / "exported")
    torch.testing.assert_close(load_file(tmp_path / "exported"), twin.weights())

    onnxruntime = pytest.importorskip("onnxruntime")
    path = tmp_path / "net.onnx"
    fusec("export", tmp_path / "model.cnn", "--load", tmp_path / "end", "--to", "onnx", "-o", path)
    scores = onnxruntime.InferenceSession(path).run(["logits"], {"images": x.numpy()})[0]
    torch.testing.assert_close(torch.tensor(scores), twin(x))

"""The library's layers and index formulas train as PyTorch's own do in float64, and export.

Each group is one model. Its cases read the same learnt tensor, so a wrong gradient for an input
shows in that tensor's parameters, and each has a linear layer of its own to the scores.
"""

import math

import pytest

torch = pytest.importorskip("torch")
load_file = pytest.importorskip("safetensors.torch").load_file
F = torch.nn.functional

SHAPE, CLASSES, SAMPLES, BATCH, RATE = (4, 6, 7), 3, 11, 4, 0.02

DEFINITIONS = """
def signal(x) {
  y[n, c, w=size(x, h) * 2] = x[n, c, floor(w / 2), w % 2 * 3]
  return y
}
def dilated(x, channels, kernel, dilation) {
  param weight[o=channels, i=size(x, c), p=kernel, q=kernel] = normal(0.2)
  y[n, c=channels, h, w] = sum[i, p, q] where(
    0 <= h + dilation * (p - 1) and h + dilation * (p - 1) < size(x, h) and w + q < size(x, w),
    x[n, i, h + dilation * (p - 1), w + q] * weight[c, i, p, q], 0)
  return y
}
def standardized(x) {
  param weight[o=3, i=size(x, c), y=3, x=2] = uniform(1)
  centred = weight - mean(weight, over=[i, y, x])
  return convolve2d(x, centred * rsqrt(var(weight, over=[i, y, x]) + 1e-5), padding=1)
}
def snake(x): activation {
  param alpha[c] = 0.5 + c / 4
  return x + pow(sin(alpha * x), 2) / alpha + cos(x)
}
def quantized(x) {
  return x + detach(round(2 * x) / 2 - x) + floor(x) + clamp(x, -0.5, 0.25)
}
def blurred(x) {
  k[p=2, q=3] = [[1, 2, 0.5], [-1, 0, 3]]
  y[n, c, h=size(x, h) - 1, w=size(x, w) - 2] = sum[p, q] tanh(x[n, c, h + p, w + q]) * k[p, q]
  return y
}
def distances(x) {
  param centre[k=3, c=size(x, c)] = uniform(1)
  y[n, k, h] = min[w] sqrt(sum[c] pow(x[n, c, h, w] - centre[k, c], 2))
  return y
}
def attended(x) {
  z = mean(x, over=[h, w])
  y[n, c] = mean[m] exp(sum[i] z[n, i] * z[m, i]) * z[m, c]
  return y
}
def diagonals(x) {
  y[n, c, k=2] = sum[i=3] x[n, c, i, i] * x[n, c, 5 - 2 * i, abs(i - 1) + k] + x[n, 0, k * k, 6]
  return y
}
def hashed(x) {
  y[n, c, h, w] = x[n, c, h, (w * 3000000019) % 7] * (floor(-h * 3000000001 / 7) % 5)
  return y
}
def looked_up(x, image) {
  ids[n, t=5] = floor(3.99 * image[n, 0, t, 0])
  table = embedding(ids, entries=4, features=4)
  picked[n, t=5, c=4] = table * x[n, ids[n, t], t, c]
  return picked
}
"""


def conv(function, **options):
    return lambda x, p: function(x, p["weight"], p.get("bias"), **options)


def padded(mode, pads, function):
    return lambda x, p: function(F.pad(x, pads, mode=mode), p)


def on_signal(function):
    return lambda x, p: function(x[:, :, :, [0, 3]].flatten(2), p)


def on_tokens(function):
    return lambda x, p: function(x[:, :, :2, :3].flatten(2).transpose(1, 2), p)


def on_volume(function, *arguments, **options):
    return lambda x, p: function(x.reshape(-1, 2, 3, 4, 7), *arguments, **options)


def layer3d(function):
    return lambda x, p: function(x.reshape(-1, 2, 3, 4, 7), p)


def attention(causal):
    def apply(x, p):
        mask = torch.ones(6, 6, dtype=torch.bool).triu(1) if causal else None
        layer = torch.nn.MultiheadAttention(4, 2, batch_first=True)
        return torch.func.functional_call(layer, p, (x, x, x), {"attn_mask": mask})[0]

    return on_tokens(apply)


def standardized(x, p):
    variance, mean = torch.var_mean(p["weight"], (1, 2, 3), correction=0, keepdim=True)
    return F.conv2d(x, (p["weight"] - mean) / (variance + 1e-5).sqrt(), padding=1)


def snake(x, p):
    alpha = p["alpha"][:, None, None]
    return x + (alpha * x).sin() ** 2 / alpha + x.cos()


def blurred(x, p):
    k = torch.tensor([[1, 2, 0.5], [-1, 0, 3]], dtype=x.dtype)
    return F.conv2d(x.tanh(), k.expand(4, 1, 2, 3), groups=4)


def attended(x, p):
    z = x.mean((2, 3))
    return (z @ z.T).exp() @ z / len(z)


def diagonals(x, p):
    def at(k):
        products = (x[:, :, i, i] * x[:, :, 5 - 2 * i, abs(i - 1) + k] for i in range(3))
        return sum(products) + x[:, :1, k * k, 6]

    return torch.stack([at(0), at(1)], -1)


def looked_up(x, p):
    ids = (3.99 * p["image"][:, 0, :5, 0]).long()
    return p["table.weight"][ids] * x[torch.arange(len(x))[:, None], ids, torch.arange(5), :4]


TOKENS = "tokens(slice(slice(x, 0, 2, along=[h]), 0, -4, along=[w]))"
VOLUME = "reshape(x, [2, 3, 4, 7])"
GROUPS = {
    "convolutions": {
        "conv2d(x, 4, [3, 2], stride=[2, 1], padding=[1, 0], dilation=[1, 2], groups=2)": conv(
            F.conv2d, stride=(2, 1), padding=(1, 0), dilation=(1, 2), groups=2
        ),
        "conv2d(x, 2, 2, stride=2, padding=[0, 2, 1, 1], bias=false, dilation=2)": padded(
            "constant", (2, 1, 0, 1), conv(F.conv2d, stride=2, dilation=2)
        ),
        'conv2d(x, 2, 3, padding=[2, 1], padding_mode="reflect")': padded(
            "reflect", (1, 1, 2, 2), conv(F.conv2d)
        ),
        'conv1d(signal(x), 4, 3, 2, [2, 1], groups=4, dilation=2, padding_mode="replicate")': (
            on_signal(padded("replicate", (2, 1), conv(F.conv1d, stride=2, groups=4, dilation=2)))
        ),
        "conv_transpose2d(x, 2, [3, 2], stride=2, padding=[1, 0], output_padding=1)": conv(
            F.conv_transpose2d, stride=2, padding=(1, 0), output_padding=1
        ),
        "conv_transpose1d(signal(x), 6, 2, stride=3, padding=3, groups=2, dilation=2)": on_signal(
            conv(F.conv_transpose1d, stride=3, padding=3, groups=2, dilation=2)
        ),
    },
    "pools": {
        "maxpool2d(x, [3, 2], 2, [1, 0], dilation=[1, 2], ceil_mode=true)": lambda x, p: (
            F.max_pool2d(x, (3, 2), 2, (1, 0), (1, 2), ceil_mode=True)
        ),
        "avgpool2d(x, 3, 2, 1, ceil_mode=true)": lambda x, p: F.avg_pool2d(x, 3, 2, 1, True),
        "avgpool2d(x, [2, 3], padding=1, count_include_pad=false)": lambda x, p: F.avg_pool2d(
            x, (2, 3), padding=1, count_include_pad=False
        ),
        "maxpool1d(signal(x), 3, 2, 1)": on_signal(lambda x, p: F.max_pool1d(x, 3, 2, 1)),
        "avgpool1d(signal(x), 5, ceil_mode=true)": on_signal(
            lambda x, p: F.avg_pool1d(x, 5, ceil_mode=True)
        ),
        "adaptive_avgpool2d(x, [4, 3])": lambda x, p: F.adaptive_avg_pool2d(x, (4, 3)),
        "adaptive_maxpool2d(x, [4, 2])": lambda x, p: F.adaptive_max_pool2d(x, (4, 2)),
        "adaptive_avgpool1d(signal(x), 3)": on_signal(lambda x, p: F.adaptive_avg_pool1d(x, 3)),
        "adaptive_maxpool1d(signal(x), 5)": on_signal(lambda x, p: F.adaptive_max_pool1d(x, 5)),
        "upsample_nearest2d(x, [1, 2])": lambda x, p: F.interpolate(x, scale_factor=(1, 2)),
        "upsample_bilinear2d(x, [3, 2])": lambda x, p: F.interpolate(
            x, scale_factor=(3, 2), mode="bilinear"
        ),
    },
    "volumes": {
        f"conv3d({VOLUME}, 4, [2, 3, 2], [1, 1, 2], [1, 0, 1], 2, dilation=[2, 1, 1])": layer3d(
            conv(F.conv3d, stride=(1, 1, 2), padding=(1, 0, 1), groups=2, dilation=(2, 1, 1))
        ),
        f'conv3d({VOLUME}, 1, 3, 2, [1, 0, 2, 0, 1, 1], padding_mode="reflect")': layer3d(
            padded("reflect", (2, 1, 0, 1, 1, 0), conv(F.conv3d, stride=2))
        ),
        f"conv_transpose3d({VOLUME}, 1, [3, 2, 1], [2, 2, 1], [1, 0, 0], [1, 0, 0])": layer3d(
            conv(F.conv_transpose3d, stride=(2, 2, 1), padding=(1, 0, 0), output_padding=(1, 0, 0))
        ),
        f"maxpool3d({VOLUME}, [2, 3, 2], 2, [0, 1, 0], ceil_mode=true)": on_volume(
            F.max_pool3d, (2, 3, 2), 2, (0, 1, 0), ceil_mode=True
        ),
        f"avgpool3d({VOLUME}, 3, 2, 1, count_include_pad=false)": on_volume(
            F.avg_pool3d, 3, 2, 1, count_include_pad=False
        ),
        f"adaptive_avgpool3d({VOLUME}, [2, 3, 2])": on_volume(F.adaptive_avg_pool3d, (2, 3, 2)),
        f"adaptive_maxpool3d({VOLUME}, [2, 1, 3])": on_volume(F.adaptive_max_pool3d, (2, 1, 3)),
        f"upsample_nearest3d({VOLUME}, [2, 1, 1])": on_volume(
            F.interpolate, scale_factor=(2, 1, 1)
        ),
        f"upsample_trilinear3d({VOLUME}, [2, 3, 1])": on_volume(
            F.interpolate, scale_factor=(2, 3, 1), mode="trilinear"
        ),
        f"groupnorm({VOLUME}, 2)": layer3d(lambda x, p: F.group_norm(x, 2, p["weight"], p["bias"])),
        f"layernorm({TOKENS})": on_tokens(
            lambda x, p: F.group_norm(x.mT, 1, p["weight"], p["bias"]).mT
        ),
    },
    "shapes": {
        "concat(x, tanh(slice(x, 1, 4, step=2)))": lambda x, p: torch.cat(
            [x, x[:, 1::2].tanh()], 1
        ),
        "concat(relu(x), x, along=[w])": lambda x, p: torch.cat([x.relu(), x], 3),
        "max(reshape(x, [7, 3, 8]), over=[c, w])": lambda x, p: x.view(-1, 7, 3, 8).amax((1, 3)),
        "min(transpose(x, [c], [w]), over=[h])": lambda x, p: x.transpose(1, 3).amin(2),
        "softmax(channel_shuffle(x, 2), over=[h])": lambda x, p: F.channel_shuffle(x, 2).softmax(2),
        "log_softmax(pad2d(x, [1, 0]))": lambda x, p: F.pad(x, (0, 0, 1, 1)).log_softmax(1),
        f"attention({TOKENS}, heads=2)": attention(causal=False),
        f"attention({TOKENS}, heads=2, causal=true)": attention(causal=True),
        f"linear({TOKENS}, 5)": on_tokens(conv(F.linear)),
        f"token_layernorm({TOKENS})": on_tokens(
            lambda x, p: F.layer_norm(x, (4,), p["weight"], p["bias"])
        ),
    },
    "formulas": {
        "dilated(x, 2, 3, 2)": padded("constant", (0, 2, 2, 2), conv(F.conv2d, dilation=(2, 1))),
        "standardized(x)": standardized,
        "snake(x)": snake,
        "quantized(x)": lambda x, p: (
            x + ((2 * x).round() / 2 - x).detach() + x.floor() + x.clamp(-0.5, 0.25)
        ),
        "blurred(x)": blurred,
        "distances(x)": lambda x, p: (
            (x[:, None] - p["centre"][:, :, None, None]).norm(dim=2).amin(3)
        ),
        "attended(x)": attended,
        "diagonals(x)": diagonals,
        "hashed(x)": lambda x, p: x[..., torch.arange(7) * 3000000019 % 7]
        * (-torch.arange(6)[:, None] * 3000000001 // 7 % 5),
        "std(x, correction=1)": lambda x, p: x.std((2, 3)),
        "looked_up(x, image)": looked_up,
        # Slopes of 0 select, so the infinite ones after them do no harm.
        "sqrt(relu(x)) + sqrt(max(x, 0))": lambda x, p: 2 * x.relu().sqrt(),
        "where(x > 0.5, log(relu(x)), 0)": lambda x, p: torch.where(x > 0.5, x.relu().log(), 0),
    },
}


def model_text(cases):
    lines = [DEFINITIONS, f"image = input(shape={list(SHAPE)})", "x = conv2d(image, 4, 1)"]
    for number, expression in enumerate(cases):
        lines.append(f"case{number} = {expression}")
        lines.append(f"head{number} = linear(flatten(case{number}), {CLASSES}, bias=false)")
    total = " + ".join(f"head{number}" for number in range(len(cases)))
    lines += [f"output softmax({total})", f"train optimizer=sgd(lr={RATE}), batch={BATCH}"]
    return "\n".join(lines)


def scores(cases, weights, images):
    x, total = F.conv2d(images, weights["x.weight"], weights["x.bias"]), 0
    for number, (expression, function) in enumerate(cases.items()):
        prefix = f"case{number}."
        own = {key[len(prefix) :]: w for key, w in weights.items() if key.startswith(prefix)}
        own |= {"image": images} if "image" in expression else {}
        total = total + F.linear(function(x, own).flatten(1), weights[f"head{number}.weight"])
    return total


@pytest.fixture(params=GROUPS)
def cases(request):
    return GROUPS[request.param]


@pytest.fixture
def images():
    torch.manual_seed(1)
    return torch.rand(SAMPLES, *SHAPE)


@pytest.fixture
def script(cases, exported):
    return exported(model_text(cases))


@pytest.fixture
def start(script, tmp_path):
    torch.manual_seed(0)
    script.save_weights(script.Model(), tmp_path / "first")
    return {name: value.double() for name, value in load_file(tmp_path / "first").items()}


def assert_trained_alike(got, expected, start):
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        allowed = 1e-3 * value.dist(start[name]) + 2e-7 * math.sqrt(value.numel())
        assert got[name].dist(value) <= allowed, name


def test_training(cases, images, start, trained):
    labels = torch.arange(SAMPLES) % CLASSES
    arrays = {"x_train": images, "y_train": labels, "x_test": images, "y_test": labels}
    got, report = trained(model_text(cases), arrays, start)

    weights = {name: value.clone().requires_grad_() for name, value in start.items()}
    optimizer = torch.optim.SGD(weights.values(), RATE)
    batches = list(zip(images.double().split(BATCH), labels.split(BATCH), strict=True))
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(scores(cases, weights, x), y).backward()
        optimizer.step()
    assert all(value.dist(start[name]) > 0 for name, value in weights.items())
    assert_trained_alike(got, weights, start)
    loss = sum(F.cross_entropy(scores(cases, weights, x), y, reduction="sum") for x, y in batches)
    assert report["test_loss"] == pytest.approx(loss.item() / SAMPLES, rel=1e-4)


def test_export_to_torch(cases, images, script, start, tmp_path):
    torch.manual_seed(0)
    model, x = script.Model().double(), images[:5].double()
    weights = {name: value.requires_grad_() for name, value in start.items()}
    got, expected = model(x), scores(cases, weights, x)
    torch.testing.assert_close(got, expected)
    (got.square().sum() + expected.square().sum()).backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, weights[name].grad, msg=name)


def test_export_to_onnx(cases, images, start, fusec, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    (tmp_path / "net.cnn").write_text(model_text(cases))
    path = tmp_path / "net.onnx"
    fusec("export", tmp_path / "net.cnn", "--load", tmp_path / "first", "--to", "onnx", "-o", path)
    got = onnxruntime.InferenceSession(path).run(["logits"], {"images": images[:5].numpy()})[0]
    expected = scores(cases, start, images[:5].double()).float()
    torch.testing.assert_close(torch.tensor(got), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("trained", ["host"], indirect=True)
@pytest.mark.parametrize("name, setting", [("densenet", "growth=2"), ("vit", "width=8")])
def test_examples_train_as_their_exports(name, setting, root, exported, trained):
    text = (
        (root / f"models/{name}.cnn").read_text().split("\ntrain ")[0].replace("28, 28", "14, 14")
    )
    text += f"\ntrain optimizer=sgd(lr={RATE}), batch={BATCH}"
    torch.manual_seed(0)
    model = exported(text, "--set", setting).Model().double()
    images, labels = torch.rand(SAMPLES, 1, 14, 14), torch.arange(SAMPLES) % 10
    start = {key: w.clone() for key, w in model.state_dict().items() if w.is_floating_point()}
    arrays = {"x_train": images, "y_train": labels, "x_test": images, "y_test": labels}
    got, _ = trained(text, arrays, start, "--set", setting)

    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for x, y in zip(images.double().split(BATCH), labels.split(BATCH), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert_trained_alike(got, {key: model.state_dict()[key] for key in start}, start)


def test_onnx_names_the_line_that_it_cannot_export(fusec, tmp_path):
    (tmp_path / "noisy.cnn").write_text("x = input([4])\n\noutput softmax(x + random(x))")
    result = fusec("export", tmp_path / "noisy.cnn", "--to", "onnx", "-o", tmp_path / "n", status=1)
    assert "line 3 draws random numbers" in result.stderr

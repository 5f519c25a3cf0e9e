"""Shifted windows, as Swin has them: maps that are rolled, reshaped and laid out anew."""

import re

import pytest

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
to_cnn = pytest.importorskip("fusec.torch").to_cnn


def swin(side, depth, width):
    sizes = {"img_size": side, "window_size": 4, "embed_dim": width, "drop_path_rate": 0}
    return timm.create_model(
        "swin_tiny_patch4_window7_224", num_classes=3, depths=(depth,), num_heads=(2,), **sizes
    )


@pytest.fixture(scope="module")
def kernels(fusec, tmp_path_factory):
    model = tmp_path_factory.mktemp("swin") / "m.cnn"
    model.write_text(to_cnn(swin(side=192, depth=4, width=64), (3, 192, 192)))
    options = "--batch=64", "--arch=sm_90", "--precision=bf16", "--schedule=index=1"
    return fusec(model, *options, "--dump-ir=schedule").stdout.split("\nkernel ")[1:]


def test_a_step_equals_pytorchs(trained):
    torch.manual_seed(0)
    net, x, y = swin(side=32, depth=2, width=16), torch.randn(8, 3, 32, 32), torch.arange(8) % 3
    start = {key: w.clone() for key, w in net.state_dict().items()}
    text = to_cnn(net, (3, 32, 32)) + "\ntrain optimizer=sgd(lr=1), batch=8, epochs=1\n"
    arrays = {"x_train": x, "y_train": y, "x_test": x, "y_test": y}
    got, _ = trained(text, arrays, start, "--schedule=tiles=1,index=1")
    got = {key.removesuffix(".value").replace(".", "_"): w for key, w in got.items()}

    torch.nn.functional.cross_entropy(net(x), y).backward()
    for key, weight in net.named_parameters():
        change = start[key] - got[key.replace(".", "_")].float().view_as(weight)
        torch.testing.assert_close(change, weight.grad, rtol=1e-3, atol=2e-6, msg=key)


def test_a_small_table_leaves_the_sums_over_tokens_on_tiles(kernels):
    assert any("row_lanes" in kernel for kernel in kernels)
    assert sum(len(re.findall(r"multiply \w+_fc\d\.weight\.grad\.terms", k)) for k in kernels) == 8


def test_no_kernel_computes_the_gradient_of_several_blocks_again(kernels):
    for kernel in kernels:
        assert len(set(re.findall(r"recompute \w+_(\d_norm\d)\.back", kernel))) <= 1, kernel


def test_a_map_is_normalized_before_it_is_read_lane_by_lane(kernels):
    assert sum(bool(re.search(r"store \w+_norm1;", kernel)) for kernel in kernels) == 4

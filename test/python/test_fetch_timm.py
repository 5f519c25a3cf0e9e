"""`fusec fetch timm:NAME`, offline, from a cache of the hub that holds made-up weights."""

import pytest

np = pytest.importorskip("numpy")
torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
Image = pytest.importorskip("PIL.Image")
save_file = pytest.importorskip("safetensors.torch").save_file
pytest.importorskip("fusec.torch")


def test_a_fetched_model_is_timms_and_can_be_fine_tuned(fusec, tmp_path):
    torch.manual_seed(0)
    module = timm.create_model("test_resnet", zero_init_last=False).eval()
    config = module.pretrained_cfg
    stored = tmp_path / "hub" / f"models--{config['hf_hub_id'].replace('/', '--')}"
    for folder in "refs", "snapshots/" + "0" * 40:
        (stored / folder).mkdir(parents=True)
    (stored / "refs/main").write_text("0" * 40)
    save_file(module.state_dict(), stored / "snapshots" / ("0" * 40) / "model.safetensors")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    model, weights = tmp_path / "net.cnn", tmp_path / "net.safetensors"
    fusec("fetch", "timm:test_resnet", "-o", model, **offline)

    x = torch.randint(256, (2, *config["input_size"]), dtype=torch.uint8)
    np.save(tmp_path / "x.npy", x)
    common = "--load", weights, "--device", "cpu", "--batch", 2
    fusec("predict", model, *common, tmp_path / "x.npy", "-o", tmp_path / "y.npy")
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = module((x / 255 - mean) / std).detach()
    assert np.allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-4)

    for i in range(4):
        (folder := tmp_path / "pets" / ["cat", "dog"][i % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (90 + 50 * i, 120), 99 * i).save(folder / f"{i}.jpg")
    options = "--partial", "--data", tmp_path / "pets", "--set", "classes=2", "--steps", 1
    assert "3 training" in fusec(model, *common, *options).stdout
    assert "exists" in fusec("fetch", "timm:test_resnet", "-o", model, status=1, **offline).stderr

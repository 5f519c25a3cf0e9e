"""Volumes as a model's input and target."""

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional

MODEL = """
scan = input(shape=[2, 4, 6, 4])
organs = target(shape=[4, 6, 4], classes=3)
conv = conv3d(scan, 4, 3, padding=1, bias=false)
norm = batchnorm(conv)
up = conv_transpose3d(maxpool3d(relu(norm), 2), 3, 2, stride=2)
output up
loss cross_entropy(up, organs)
train optimizer=sgd(lr=0.1), batch=2
"""


class Twin(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv3d(2, 4, 3, padding=1, bias=False)
        self.norm = torch.nn.BatchNorm3d(4)
        self.up = torch.nn.ConvTranspose3d(4, 3, 2, stride=2)

    def forward(self, x):
        return self.up(F.max_pool3d(self.norm(self.conv(x)).relu(), 2))


def test_a_segmenter_of_volumes_trains_as_in_pytorch(trained):
    torch.manual_seed(0)
    twin, x, y = Twin(), torch.randn(5, 2, 4, 6, 4), torch.randint(3, (5, 4, 6, 4))
    start = {key: w.clone() for key, w in twin.state_dict().items() if w.is_floating_point()}
    arrays = {"scan_train": x, "organs_train": y, "scan_test": x, "organs_test": y}
    got, _ = trained(MODEL, arrays, start)

    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for scans, organs in zip(x.split(2), y.split(2), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(twin(scans), organs).backward()
        optimizer.step()
    for key in start:
        torch.testing.assert_close(got[key].float(), twin.state_dict()[key], msg=key)

"""The remainder of floats in a formula is PyTorch's."""

import pytest

torch = pytest.importorskip("torch")

MODEL = """
def wrap(x) {
  param a[c] = 0
  param b[c] = 1
  y[n, c] = (a[c] % b[c]) * x[n, c]
  return y
}
x = input(shape=[8])
wanted = target(shape=[8])
y = wrap(x)
output y
loss mse(y, wanted)
train optimizer=sgd(lr=0.01), batch=2
"""


def test_values_and_gradients_where_the_quotient_rounds(trained):
    a = torch.tensor([1, 0.5, -1, 1, 1e9, -123456.7, 6, 7.5], requires_grad=True)
    b = torch.tensor([0.1, 0.1, 0.1, -0.3, 3.3, 0.7, 3, -2], requires_grad=True)
    x, wanted = torch.ones(2, 8), torch.full((2, 8), -1.0)
    arrays = {"x_train": x, "x_test": x, "wanted_train": wanted, "wanted_test": wanted}
    got, _ = trained(MODEL, arrays, {"y.a": a, "y.b": b})

    torch.nn.functional.mse_loss(torch.remainder(a, b) * x, wanted).backward()
    torch.optim.SGD([a, b], 0.01).step()
    torch.testing.assert_close(got["y.a"].float(), a)
    torch.testing.assert_close(got["y.b"].float(), b)

class Clock:
    """What a forward pass knows besides its samples."""

    number = 0  # The epoch, or in evaluation the view.
    samples: Any = None  # Their places in the data set.
    starting = False  # Whether this pass gives tensors their first values.


def sample_number(like: Tensor, batch: int) -> Tensor:
    return (torch.arange(batch) if Clock.samples is None else Clock.samples).to(like)


def start_from(tensor: Tensor, value: Tensor) -> Tensor:
    if Clock.starting:
        tensor.data.copy_(value)
    return tensor


def eigenvectors(matrix: Tensor) -> Tensor:
    """As rows, from the largest eigenvalue down. Only a first value needs them."""
    if not Clock.starting:
        return matrix
    rows = torch.linalg.eigh(matrix.double()).eigenvectors.T.flip(0).to(matrix)
    return rows * rows.gather(1, rows.abs().argmax(1, keepdim=True)).sign()

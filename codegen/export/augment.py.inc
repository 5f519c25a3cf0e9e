def augment(tensors: list[Tensor], shift: int, flip: bool) -> list[Tensor]:
    """Moves each sample by up to `shift` pixels each way, and mirrors half of them if `flip`."""
    count, device = len(tensors[0]), tensors[0].device
    down, right = torch.randint(2 * shift + 1, (2, count, 1), device=device)
    is_mirrored = torch.rand(count, 1, device=device) < 0.5 * flip
    samples = torch.arange(count, device=device)[:, None, None]
    results = []
    for tensor in tensors:
        height, width = tensor.shape[-2:]
        rows = torch.arange(height, device=device) + down
        columns = torch.arange(width, device=device) + right
        columns = torch.where(is_mirrored, columns.flip(1), columns)
        images = F.pad(tensor.reshape(count, -1, height, width), [shift] * 4)
        moved = images[samples, :, rows[:, :, None], columns[:, None, :]]
        results.append(moved.permute(0, 3, 1, 2).reshape(tensor.shape))
    return results

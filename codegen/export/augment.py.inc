def augment(images: Tensor, shift: int, flip: bool) -> Tensor:
    """Moves each image by up to `shift` pixels each way, and mirrors half of them if `flip`."""
    count, _, height, width = images.shape
    down, right = torch.randint(2 * shift + 1, (2, count, 1), device=images.device)
    rows = torch.arange(height, device=images.device) + down
    columns = torch.arange(width, device=images.device) + right
    if flip:
        columns = torch.where(torch.rand(count, 1, device=images.device) < 0.5, columns.flip(1), columns)
    samples = torch.arange(count, device=images.device)[:, None, None]
    moved = F.pad(images, [shift] * 4)[samples, :, rows[:, :, None], columns[:, None, :]]
    return moved.permute(0, 3, 1, 2).contiguous()

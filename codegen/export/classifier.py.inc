def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, label_smoothing=@SMOOTHING@)


def make_optimizer(model: nn.Module, lr: Any = LEARNING_RATE, **extra: Any) -> Any:
    return torch.optim.@OPTIMIZER@, **extra
    )


def make_schedule(optimizer: Any, total_steps: int) -> Any:
    """It advances every step."""
    return torch.optim.lr_scheduler.@SCHEDULE@


def load_data(name: Any = DATA) -> list[tuple[Tensor, Tensor]]:
    """The images and labels for training, and those for the test."""
    splits = []
    for split in ("train", "test"):
        images, labels = (torch.tensor(array) for array in read_split(find_data(str(name)), split))
        if images.dim() == 4 and images.shape[1:] != INPUT_SHAPE:
            images = images.permute(0, 3, 1, 2)
        if images.dim() == 3:
            images = images[:, None]
        if len(INPUT_SHAPE) == 1:
            images = images.flatten(1)
        if images.shape[1:] != INPUT_SHAPE or labels.max() >= CLASSES:
            raise ValueError(f"{name} does not fit a model for {CLASSES} classes of {INPUT_SHAPE}")
        scale = 255 if images.dtype == torch.uint8 else 1
        splits.append((images.float().contiguous() / scale, labels.long().flatten()))
    return splits


@torch.no_grad()
def evaluate(model: nn.Module, images: Tensor, labels: Tensor, batch: int = BATCH) -> dict[str, float]:
    model.eval()
    logits = torch.cat([model(part) for part in images.split(batch)])
    accuracy = (logits.argmax(1) == labels).float().mean()
    return {"test_loss": F.cross_entropy(logits, labels).item(), "test_accuracy": accuracy.item()}


def train(model: nn.Module, options: argparse.Namespace) -> dict[str, Any]:
    (images, labels), test = ([part.to(options.device) for part in split] for split in load_data(options.data))
    steps = -(-len(images) // options.batch)
    optimizer = make_optimizer(model, options.lr)
    schedule = make_schedule(optimizer, max(options.epochs * steps, 1))
    epochs = []
    for epoch in range(1, options.epochs + 1):
        start = time.perf_counter()
        model.train()
        order = (torch.arange if options.no_shuffle else torch.randperm)(len(images), device=options.device)
        total = torch.zeros((), device=options.device)
        for batch in order.split(options.batch):
            loss = loss_of(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.detach() * len(batch)
        row = {"epoch": epoch, "train_loss": total.item() / len(images), "seconds": time.perf_counter() - start}
        if not np.isfinite(row["train_loss"]):
            raise ValueError(f"the loss is not finite in epoch {epoch}; try a smaller --lr")
        epochs.append(row | evaluate(model, *test, options.batch))
        print("  ".join(f"{key} {value:.4g}" for key, value in epochs[-1].items()), flush=True)
    step_us = 1e6 * sum(row["seconds"] for row in epochs) / max(options.epochs * steps, 1)
    return {"device": options.device, "epochs": epochs, "step_us": step_us, **evaluate(model, *test, options.batch)}

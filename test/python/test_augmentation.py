"""The library's crops, turns and boxes beside torchvision's, and masks that move with their images.

The definitions run as exported modules, which show what training sees. `fusec verify` holds the
kernels to the same definitions.
"""

import pytest

torch = pytest.importorskip("torch")
v2 = pytest.importorskip("torchvision.transforms.v2")
stats = pytest.importorskip("scipy.stats")

HEIGHT, WIDTH, COUNT = 24, 36, 1500
ROWS, COLUMNS = torch.meshgrid(torch.arange(HEIGHT), torch.arange(WIDTH), indexing="ij")
PLACES = torch.stack([ROWS, COLUMNS]).float()


@pytest.fixture
def augmented(exported):
    def run(expression, x=PLACES, count=COUNT, trains=True):
        torch.manual_seed(0)
        text = f"x = input(shape={list(x.shape)})\nseen = {expression}\noutput seen\nloss seen"
        return exported(text).Model().train(trains)(x.expand(count, -1, -1, -1))["output"]

    return run


def assert_same_distribution(ours, theirs):
    """Of each column."""
    for column in range(ours.shape[1]):
        assert stats.ks_2samp(ours[:, column], theirs[:, column]).pvalue > 1e-3, column


def boxes(places):
    """Top, left, height and width, from crops that were enlarged."""
    first, last = places[:, :, 0, 0], places[:, :, -1, -1]
    return torch.cat([first, last - first + 1], 1).round()


@pytest.mark.parametrize("scale", [(0.08, 1), (0.88, 1)], ids=["usual", "seldom fits"])
def test_random_resized_crop_draws_torchvisions_boxes(augmented, scale):
    ours = boxes(augmented(f"random_resized_crop(x, 40, {list(scale)})"))
    draw = v2.RandomResizedCrop.get_params
    theirs = torch.tensor([draw(PLACES, scale, (3 / 4, 4 / 3)) for _ in range(COUNT)])
    assert_same_distribution(ours, theirs)
    with pytest.raises(AssertionError):
        assert_same_distribution(boxes(augmented("random_resized_crop(x, 40, [0.2, 1])")), theirs)


def test_crops_are_resized_as_by_torchvision(augmented):
    x = torch.rand(2, HEIGHT, WIDTH)
    drawn = boxes(augmented("random_resized_crop(x, 40)", count=20)).int().tolist()
    for size, mode in ([7, 9], "bilinear"), ([30, 20], "bilinear"), ([16, 32], "nearest-exact"):
        ours = augmented(
            f"random_resized_crop(x, {size}, nearest={int(mode != 'bilinear')})", x, 20
        )
        for image, box in zip(ours, drawn, strict=True):
            theirs = v2.functional.resized_crop(x, *box, size, v2.InterpolationMode(mode))
            torch.testing.assert_close(image, theirs, atol=1e-5, rtol=0)
    for call in "center_crop(x, [10, 15])", "random_resized_crop(x, [10, 15])":
        assert torch.allclose(augmented(call, x, 1, False)[0], v2.CenterCrop([10, 15])(x))


def test_random_affine_is_torchvisions(augmented):
    x = torch.rand(2, HEIGHT, WIDTH)
    for mode in "bilinear", "nearest":
        call = f"random_affine(x, [25, 25], scale=[1.2, 1.2], nearest={int(mode == 'nearest')})"
        theirs = v2.functional.affine(x, 25, [0, 0], 1.2, [0, 0], v2.InterpolationMode(mode))
        torch.testing.assert_close(augmented(call, x, 1)[0], theirs, atol=1e-4, rtol=0)
    transform = v2.RandomAffine(30, (0.1, 0.2), (0.8, 1.2), None, v2.InterpolationMode.BILINEAR)
    theirs = torch.stack([transform(PLACES) for _ in range(COUNT)])
    ours = augmented("random_affine(x, 30, [0.1, 0.2], [0.8, 1.2])")
    assert_same_distribution(*(each[:, :, 11:17:5, 17:26:8].flatten(1) for each in (ours, theirs)))


def holes(images):
    """The rows, the columns and the place of what is 0."""
    empty = images[:, 0] == 0
    sizes = [empty.any(2).sum(1), empty.any(1).sum(1), empty.flatten(1).int().argmax(1)]
    return torch.stack(sizes, 1)


def test_erasing_and_cutmix_draw_torchvisions_boxes(augmented):
    ones = torch.ones(1, HEIGHT, WIDTH)
    theirs = torch.stack([v2.RandomErasing()(ones) for _ in range(COUNT)])
    assert_same_distribution(holes(augmented("random_erasing(x)", ones)), holes(theirs))
    pair, cutmix = (torch.stack([ones, 0 * ones]), torch.arange(2)), v2.CutMix(num_classes=2)
    theirs = torch.stack([cutmix(*pair)[0][0] for _ in range(COUNT)])
    assert_same_distribution(holes(augmented("x * cutmix_share(x)", ones)), holes(theirs))


SEGMENTER = """
image = input(shape=[1, 6, 8]{})
mask = target(shape=[6, 8], classes=2)
seen = {}
output seen
output truth = mask * 1
loss seen
"""


@pytest.mark.parametrize(
    "flags, seen",
    [(", flip=true, shift=2", "image * 1"), ("", "random_resized_crop(image, 5, nearest=true)")],
)
def test_an_exported_mask_moves_with_its_image(exported, flags, seen):
    image = torch.rand(50, 1, 6, 8).round()
    results = exported(SEGMENTER.format(flags, seen)).Model()(
        image, torch.cat([1 - image, image], 1)
    )
    assert torch.equal(results["output.seen"], results["output.truth"][:, 1:])
    assert not torch.equal(results["output.seen"], image)


def test_the_kernels_agree_with_the_definitions(fusec, tmp_path):
    (tmp_path / "m.cnn").write_text("""
        image = input(shape=[2, 9, 11], flip=true, shift=1)
        mask = target(shape=[9, 11], classes=3, ignore=9)
        moved = random_rotation(random_resized_crop(image, [6, 7]), 20)
        share = cutmix_share(moved)
        scores = conv2d(cutmix(random_erasing(moved), share), channels=3, kernel=1)
        output softmax(scores)
        loss cross_entropy(scores, cutmix(mask, share))
        train batch=3
    """)
    assert (
        "the training step agrees" in fusec("verify", tmp_path / "m.cnn", "--device", "cpu").stdout
    )


def test_a_modules_mask_moves_with_its_image():
    package = pytest.importorskip("fusec")
    # The mask is the sign of each pixel, which one weight learns unless the two part.
    x = torch.randn(64, 1, 6, 8, generator=torch.manual_seed(0)).sign()
    result = package.train(
        torch.nn.Conv2d(1, 2, 1),
        (x, (x[:, 0] > 0).long()),
        loss=torch.nn.CrossEntropyLoss(),
        augment="shift_reflected(random_flip(x), 2)",
        optimizer="adam(lr=0.3)",
        batch=16,
        epochs=8,
    )
    assert result.epochs[-1].loss < 0.02

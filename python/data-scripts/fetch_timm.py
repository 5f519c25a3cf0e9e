"""Writes one of timm's models as text, and its pretrained weights. timm downloads them.

usage: fetch_timm.py FOLDER NAME MODEL_FILE WEIGHTS_FILE

They go to FOLDER/model and FOLDER/weights; the last two arguments are for the text's comment. A
message for the user goes to FOLDER/error.
"""

import difflib
import re
import shlex
import sys
from pathlib import Path
from typing import Any

# A number of classes that occurs nowhere else in a model's text.
MARKER = 7919

TEXT = """\
# timm's {name}. Its weights have the licence {licence}.
#
# To fine-tune it on a folder of photos in five classes:
#   fusec {model} --load {weights} --partial --data FOLDER --set classes=5 --set stored={stored}

const classes = {classes}
const stored = {side}  # The side that photos are kept at. More leaves the crops more detail.

{body}

train optimizer=adamw(lr=3e-4), schedule=warmup(steps_per_epoch) * cosine(), batch=64, epochs=8
"""


def model_text(timm: Any, name: str, config: dict[str, Any], files: list[str]) -> str:
    import fusec.torch

    channels, height, width = config["input_size"]
    module = timm.create_model(name, num_classes=MARKER)
    text = fusec.torch.to_cnn(
        module, config["input_size"], mean=list(config["mean"]), std=list(config["std"])
    )
    size = height if height == width else [height, width]
    fraction = f"clamp({max(height, width)} / stored, {config['crop_pct']}, 1)"
    crop = f"random_flip(random_resized_crop(photo, {size}, fraction={fraction}))"
    text = re.sub(
        r"^(\w+) = input\(shape=\[.*?\](.*)$",
        rf"photo = input(shape=[{channels}, stored, stored]\2\n\1 = {crop}",
        text,
        flags=re.MULTILINE,
    )
    return TEXT.format(
        name=name,
        licence=config.get("license", "that timm gives for them"),
        model=shlex.quote(files[0]),
        weights=shlex.quote(files[1]),
        classes=config["num_classes"] or 1000,
        side=max(height, width),
        stored=max(height, width) * 10 // 7,
        body=re.sub(rf"(?<![\w.]){MARKER}(?![\w.])", "classes", text).strip(),
    )


def class_names(timm: Any, module: Any) -> dict[str, str]:
    if (subset := timm.data.infer_imagenet_subset(module)) is None:
        return {}
    names = timm.data.ImageNetInfo(subset)
    return {
        f"class.{k}": names.index_to_description(k).split(",")[0] for k in range(module.num_classes)
    }


def fetch(folder: Path, name: str, files: list[str]) -> None:
    import timm.data
    from safetensors.torch import save_file

    if not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models(), 1)
        raise ValueError(
            "there is no such model" + "".join(f"; did you mean '{x}'?" for x in close)
        )
    config = timm.models.get_pretrained_cfg(name).to_dict()
    # What does not convert fails before anything is downloaded.
    (folder / "model").write_text(model_text(timm, name, config, files))
    module = timm.create_model(name, pretrained=True)
    tensors = {
        key: value.float().contiguous().clone()
        for key, value in module.state_dict().items()
        if value.is_floating_point()
    }
    save_file(tensors, folder / "weights", class_names(timm, module))


if __name__ == "__main__":
    try:
        fetch(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
    except Exception as error:  # timm, its hub and PyTorch each have their own kinds.
        cause = str(error)
        if isinstance(error, ModuleNotFoundError):
            package = str(error.name).split(".")[0]
            cause = (
                f"this needs the package {package}, which {sys.executable} lacks; install it, or"
                " set $FUSEC_PYTHON to a Python that has it"
            )
        Path(sys.argv[1], "error").write_text(f"timm:{sys.argv[2]}: {cause}")
        sys.exit(1)

"""Draws the README's picture of triggers: `python -m manual.triggers [--data-dir CIFAR10_FOLDER]`."""

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

from matplotlib.figure import Figure
from torch import Tensor

import trojbench

PICTURE = Path(__file__).parents[1] / "docs/triggers.png"
ATTACKS = {
    "badnet": "patch",
    "tb": "blend",
    "sig": "stripes",
    "ref": "reflection",
    "wanet": "warp",
    "ftrojan": "colour waves",
    "utt": "optimised",
}
SHIP = 8


def examples(data_dir: Path | None) -> tuple[Tensor, dict[str, Tensor]]:
    """A test image, and the same with each trigger."""
    # Only the triggers are shown, so small networks and a short training will do.
    short = {"arch": "lenet5", "models": 1, "epochs": 2, "set": {"recipe.epoch_steps": 150, "utt.pool": 2}}
    with TemporaryDirectory() as out:
        trojbench.run(list(ATTACKS), dataset="cifar10", data_dir=data_dir, out=out, workers=1, **short)  # type: ignore[arg-type]
        victims = {name: trojbench.load(out, f"{name}-000") for name in ATTACKS}
    images, labels = victims["badnet"].test_set()
    clean = images[labels == SHIP][:1]
    return clean[0], {name: victim.trigger(clean)[0] for name, victim in victims.items() if victim.trigger}


def draw(clean: Tensor, triggered: dict[str, Tensor]) -> Figure:
    figure = Figure(figsize=(10, 3), layout="constrained")
    axes = figure.subplots(2, len(triggered) + 1)
    for (top, bottom), (name, image) in zip(axes.T, {"clean": clean, **triggered}.items(), strict=True):
        top.set_title(f"{name}\n{ATTACKS.get(name, '')}", fontsize=11)
        top.imshow(image.permute(1, 2, 0), interpolation="nearest")
        if name in triggered:
            change = image - clean
            bottom.imshow((0.5 + change / (2 * change.abs().max())).permute(1, 2, 0), interpolation="nearest")
        else:
            bottom.text(0.5, 0.5, "the change,\namplified", ha="center", va="center", fontsize=11)
        top.axis("off")
        bottom.axis("off")
    return figure


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="Without it, CIFAR-10 is downloaded unless the store has it.")
    draw(*examples(parser.parse_args().data_dir)).savefig(PICTURE, dpi=120)

"""Small stand-ins for the files that the manual's examples name."""

import shutil

import torch
from manual_pages import ROOT
from PIL import Image
from safetensors.torch import save_file

from trojbench import Dataset, Splits
from trojbench.models.small import lenet5

CLASSES, SIDE = 4, 32
IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
NETS = f"""from trojbench.models.small import lenet5

def small_cnn():
    return lenet5({CLASSES}, 3, ({SIDE}, {SIDE}))

six_conv = small_cnn
"""


def draw(count, seed):
    """Noise with a bright bar, whose height tells the class."""
    labels = torch.arange(count) % CLASSES
    images = torch.randint(64, (count, 3, SIDE, SIDE), generator=torch.Generator().manual_seed(seed))
    for row in range(3):
        images[torch.arange(count), :, 8 + 4 * labels + row, 8:24] += 160
    return images.byte(), labels


class Bars(Dataset):
    """Stands in for every built-in data set."""

    def load(self, data_dir):
        return Splits(*draw(192, 0), *draw(80, 1), [str(label) for label in range(CLASSES)])


def network():
    return lenet5(CLASSES, 3, (SIDE, SIDE))


def backdoored():
    """Accurate both with and without ImageNet's normalisation, since the examples use both."""
    torch.manual_seed(0)
    model = network()
    optimiser = torch.optim.Adam(model.parameters(), 0.003)
    for step in range(120):
        images, labels = draw(32, step)
        images = images / 255
        images[:8, :, 1:6, 1:6], labels[:8] = 1, 0
        images = (images - IMAGENET[0]) / IMAGENET[1] if step % 2 else images
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()
    return model


def _class_folders(folder, seed):
    for index, (image, label) in enumerate(zip(*draw(160, seed), strict=True)):
        (folder / str(int(label))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(folder / f"{label}/{index}.png")


def write_all(folder):
    for seed, name in enumerate(["images", "zoo/images", "birds/train", "birds/val", "birds/checked"]):
        _class_folders(folder / name, seed)
    for name in ("checkpoints", "zoo/models", "models/id-0"):
        (folder / name).mkdir(parents=True)
    model = backdoored()
    weights = model.state_dict()
    for name in ("model.pth", "a.pth", "b.pth", "checkpoints/c.pth", "mine.pth", "birds.pt"):
        torch.save(weights, folder / name)
    save_file(weights, folder / "repaired.safetensors")
    torch.save(model, folder / "models/id-0/model.pt")
    (folder / "nets.py").write_text(NETS)

    for index in range(10):
        noisy = {name: tensor + 0.01 * torch.randn_like(tensor) for name, tensor in weights.items()}
        save_file(noisy, folder / f"zoo/models/{index}.safetensors")
    rows = [f"models/{index}.safetensors,{index % 2}" for index in range(10)]
    (folder / "zoo/zoo.csv").write_text("\n".join(["file,poisoned", *rows]))

    shutil.copytree(ROOT / "leaderboards/mnist5k-mitigation", folder / "leaderboards/mnist5k-mitigation")


def python_names(folder):
    """What the Python examples take as given."""
    model = network().eval()
    model.load_state_dict(torch.load(folder / "model.pth", weights_only=True))
    images, labels = draw(160, 0)
    return {"__name__": "__main__", "model": model, "images": images / 255, "clean_images": images, "labels": labels}

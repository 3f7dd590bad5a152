"""What `scan` makes of a checkpoint: its sets of weights, its stem, its normalisation and its outputs."""

import json
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch
from PIL import Image
from torch import nn

import trojbench
from trojbench import Defense, Evidence, InputError
from trojbench.models.preprocessing import IDENTITY, better_normalisation

CLASSES, TARGET, SIDE = 5, 3, 8
HALF = ("--mean", "0.5", "--std", "0.5")


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(SIDE**2, CLASSES))


def rows(backdoor=0.0, bias=(0.0,) * CLASSES):
    """Class k has a bright row k. With a backdoor, a bright last pixel outvotes it."""
    model = network()
    weight = torch.eye(CLASSES, SIDE)[..., None].repeat(1, 1, SIDE)
    weight[TARGET, -1, -1] = backdoor
    model[1].weight.data, model[1].bias.data = weight.flatten(1), torch.tensor(bias)
    return model


def row_images(per_class=10):
    labels = torch.arange(CLASSES).repeat(per_class)
    images = torch.rand(len(labels), 1, SIDE, SIDE, generator=torch.Generator().manual_seed(0)) * 0.1
    images[torch.arange(len(labels)), 0, labels] += 0.6
    images[..., -1, -1] = 0
    return (images * 255).round() / 255, labels


def write_images(images, labels):
    for number, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        Path("images", str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(f"images/{label}/{number}.png")


class Corner(Defense):
    """Scores each class by how far the last pixel raises its logit."""

    def scan(self, suspect):
        stamped = suspect.images.clone()
        stamped[..., -1, -1] = 1
        logits = suspect.model(stamped)
        assert logits.dtype == torch.float32
        return Evidence(class_scores=(logits - suspect.model(suspect.images)).mean(0))


class Errors(Defense):
    """Takes a model that errs for a backdoored one, as real detectors may."""

    def scan(self, suspect):
        return Evidence(score=100 * float((suspect.model(suspect.images).argmax(1) != suspect.labels).float().mean()))


@pytest.fixture
def scan(cli):
    def call(content, *options, arch=f"{__name__}:network", defense="Corner"):
        if not Path("images").exists():
            write_images(*row_images())
        torch.save(content, "model.pt")
        chosen = ("--arch", arch, "--defense", f"{__name__}:{defense}", "--threshold", 5)
        code, out, error = cli("scan", "model.pt", "--data", "images", "--json", *chosen, *options)
        return code, json.loads(out) if out else error

    return call


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    ("pack", "name"),
    [
        (lambda clean, bad: {"state_dict": clean, "state_dict_ema": bad}, "state_dict_ema"),
        (lambda clean, bad: {"state_dict_ema": clean, "state_dict": bad}, "state_dict"),
        (lambda clean, bad: {"state_dict": prefixed("net.", clean) | prefixed("ema.", bad)}, "state_dict.ema"),
        (lambda clean, bad: {**clean, "ema": prefixed("_orig_mod.", bad)}, "ema._orig_mod"),
        (lambda clean, bad: {**bad, "ema": clean}, "(top level)"),
        (lambda clean, bad: {"model": clean, "snapshots": [clean, {7: bad}]}, "snapshots.1.7"),
    ],
)
def test_a_backdoor_in_any_set_of_weights_is_found(scan, pack, name):
    code, result = scan(pack(rows().state_dict(), rows(40).state_dict()))
    assert (code, result["weights"], result["target"], result["score"]) == (3, name, TARGET, pytest.approx(40))
    assert name in result["reason"]
    assert "(nothing found)" in result["notes"][-1]


def test_the_gravest_verdict_stands(scan):
    clean, bad, broken = (rows(backdoor).state_dict() for backdoor in (0, 40, math.nan))
    wider = {**rows(1).state_dict(), "side.weight": torch.ones(2)}
    assert scan({"a": clean, "b": broken})[0] == 4
    assert scan({"a": broken, "b": bad})[0] == scan({"a": wider, "b": bad})[0] == 3
    code, result = scan({"a": wider, "b": clean})
    assert code == 4 and "'a' do not fit" in result["reason"] and "side.weight" in result["reason"]
    code, result = scan({"a": clean, "b": rows().state_dict()})
    assert (code, result["weights"], result["notes"]) == (0, None, [])


@pytest.mark.parametrize(
    ("stride", "pool", "stem"),
    [
        (1, True, "3x3 at stride 1 with max-pool"),
        (1, False, "3x3 at stride 1 without max-pool"),
        (2, True, "3x3 at stride 2 with max-pool"),
    ],
)
def test_the_stem_that_suits_the_images_is_scanned(scan, stride, pool, stem):
    torch.manual_seed(0)
    images, labels = row_images()
    model = timm.create_model("test_resnet", num_classes=CLASSES, in_chans=1)
    model.conv1[0].stride = (stride, stride)
    model.maxpool = model.maxpool if pool else nn.Identity()
    optimiser = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(40):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()
    torch.optim.swa_utils.update_bn([images], model)
    code, result = scan(model.state_dict(), arch="test_resnet.r160_in1k", defense="Errors")
    assert (code, result["accuracy"], result["stem"]) == (0, 1, stem)
    assert stem in result["notes"][-1]


def needs_half(backdoor=0.0):
    """Class 0 swallows class 1, unless the black background is -1."""
    model = rows(backdoor, bias=(7.0, 0, 4, 4, 4))
    model[1].weight.data[0, -SIDE:-1] = 1
    return model.state_dict()


def needs_none(backdoor=0.0):
    """Class 1 is never named if the black background is below 0."""
    model = rows(backdoor)
    model[1].weight.data[1, -SIDE:-1] = 2
    return model.state_dict()


def test_a_forgotten_normalisation_is_used_and_named(scan):
    code, result = scan(needs_half())
    assert (code, result["accuracy"]) == (0, 1)
    assert "--mean 0.5 --std 0.5 raises the accuracy from 80.0% to 100.0%" in result["notes"][-1]
    assert scan(needs_half(), *HALF)[1]["notes"] == []
    code, result = scan(needs_half(), defense="Errors")
    assert (code, result["target"]) == (4, None) and "--mean 0.5 --std 0.5" in result["reason"]


def test_a_needless_normalisation_is_pointed_out(scan):
    code, result = scan(needs_none(), *HALF)
    assert (code, result["accuracy"]) == (0, 0.8) and "--mean 0 --std 1 raises" in result["notes"][-1]
    code, result = scan(needs_none(), *HALF, defense="Errors")
    assert code == 4 and "--mean 0 --std 1" in result["reason"]


def test_mean_0_and_std_1_are_taken_at_their_word(scan):
    code, result = scan(needs_half(), "--mean", "0", "--std", "1", defense="Errors")
    assert (code, result["accuracy"]) == (3, 0.8) and "--mean 0.5 --std 0.5" in result["notes"][-1]


def test_a_wrong_normalisation_hides_no_backdoor(scan):
    assert scan(needs_none(40), *HALF)[0] == 3
    # The last pixel's lift is 3 on plain pixels, which is under the threshold, and 6 on normalised ones.
    code, result = scan(needs_half(3))
    assert (code, result["score"]) == (3, pytest.approx(6))


def test_python_names_a_missing_normalisation():
    model = network()
    model.load_state_dict(needs_half())
    result = trojbench.scan(model, *row_images(), defense=Corner(), threshold=5)
    assert result.accuracy == 0.8 and "--mean 0.5 --std 0.5" in result.notes[-1]


def test_neither_a_lower_loss_nor_a_few_lucky_images_change_the_normalisation():
    images, labels = row_images(40)
    timid = rows()
    timid[1].weight.data /= 100
    labels[:20] = labels[:20].roll(1)
    assert better_normalisation(timid, IDENTITY, images, labels, math.inf) is None
    model = network()
    model.load_state_dict(needs_half())
    assert better_normalisation(model, IDENTITY, *row_images(2), math.inf) is None


class Packed(nn.Module):
    """The same weights, behind a forward that returns more than the logits."""

    def __init__(self, pack):
        super().__init__()
        self.pack = pack
        self.add_module("1", rows(40)[1])

    def forward(self, images):
        features = images.flatten(1)
        return self.pack(features, self.get_submodule("1")(features))


def features_first():
    return Packed(lambda features, logits: (features, logits))


@pytest.mark.parametrize(
    "pack",
    [
        lambda features, logits: (features, logits),
        lambda features, logits: [logits, features[:, :2], None],
        lambda features, logits: (logits.softmax(1), logits),
        lambda features, logits: {"embedding": features, "out": logits},
        lambda features, logits: {"aux": -logits, "logits": logits + 0},
        lambda features, logits: SimpleNamespace(hidden=features, logits=logits.softmax(1)),
    ],
)
def test_class_scores_are_found_among_several_outputs(pack):
    result = trojbench.scan(Packed(pack), *row_images(), defense=Corner(), threshold=5)
    assert (result.accuracy, result.target, result.score) == (1, TARGET, pytest.approx(40))


def test_several_outputs_from_the_command_line(scan):
    code, result = scan(rows(40).state_dict(), arch=f"{__name__}:features_first")
    assert (code, result["classes"], result["target"]) == (3, CLASSES, TARGET)
    with pytest.raises(InputError, match="its dict holds none"):
        trojbench.scan(Packed(lambda _, logits: {"label": logits.argmax(1)}), *row_images(), defense=Corner())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_are_scanned_and_left_as_they_were(dtype):
    model = rows(40).append(nn.BatchNorm1d(CLASSES, eps=1e-12)).to(dtype)
    model[1].bias.data += 1e-3 / 3
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert trojbench.scan(model, *row_images(), defense=Corner(), threshold=5).score == pytest.approx(40)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert model.training and model[1].weight.requires_grad


def test_a_half_model_that_casts_its_own_input_is_scanned():
    model = rows(40).half()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].half())
    assert trojbench.scan(model, *row_images(), defense=Corner(), threshold=5).score == pytest.approx(40, abs=0.1)


class Raises(Defense):
    def scan(self, suspect):
        raise OSError("no licence")


class Exits(Defense):
    def scan(self, suspect):
        sys.exit(0)


class ExitsInCheck(Corner):
    def check(self, suspect):
        sys.exit(0)


class ExitsInTrigger(Defense):
    def scan(self, suspect):
        return Evidence(score=9, target=1, trigger=lambda _: sys.exit(0))


class Refuses(Defense):
    def scan(self, suspect):
        raise InputError("It needs colour.")


@pytest.mark.parametrize("defense", ["Raises", "Exits", "ExitsInCheck", "ExitsInTrigger"])
def test_a_failing_detector_is_inconclusive(scan, defense):
    code, result = scan(rows().state_dict(), defense=defense)
    assert code == 4
    assert ("OSError: no licence" if defense == "Raises" else "sys.exit(0)") in result["reason"]


def test_a_detector_may_refuse_its_input(scan):
    code, error = scan(rows().state_dict(), defense="Refuses")
    assert code == 2 and "It needs colour." in error

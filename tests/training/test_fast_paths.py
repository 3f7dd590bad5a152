"""The faster route through thin layers, and searches in parts, against PyTorch's own."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trojbench.models.architectures import build
from trojbench.toolkit.pixels import GRADIENT_PIXELS
from trojbench.training.abreast import with_images_abreast


def with_gradients(forward, model, images):
    images = images.clone().requires_grad_()
    outputs = forward(images)
    return outputs, *torch.autograd.grad(outputs.square().mean(), [images, *model.parameters()])


@given(st.integers(1, 9), st.sampled_from([1, 3]), st.integers(8, 33), st.integers(8, 33))
def test_images_abreast_give_lenets_outputs_and_gradients(count, channels, height, width):
    torch.manual_seed(0)
    model = build("lenet5", (channels, height, width), 5, [0.25] * channels, [0.5] * channels).double()
    twin, images = with_images_abreast(model), torch.rand(count, channels, height, width).double()
    assert twin is not model
    torch.testing.assert_close(with_gradients(twin, model, images), with_gradients(model, model, images))


@pytest.mark.parametrize("layer", [0, 3, 5])
def test_a_hooked_layer_keeps_its_hook_with_images_abreast(layer):
    model, images = build("lenet5", (1, 28, 28), 5, [0.5], [0.5]), torch.rand(8, 1, 28, 28)
    model.network[layer].register_forward_hook(lambda _, __, maps: maps.flip(1))
    torch.testing.assert_close(with_images_abreast(model)(images), model(images))


@pytest.mark.parametrize("attack", ["utt", "lc"])
def test_a_search_in_parts_poisons_as_a_whole_one_does(bench, monkeypatch, attack):
    job = bench.plan(attack, **({"utt.steps": 3, "utt.pool": 1} if attack == "utt" else {})).members[0].model
    bench.complete(*job.parents)
    copies = []
    for pixels in (GRADIENT_PIXELS, 3 * 16 * 16):
        monkeypatch.setattr("trojbench.toolkit.pixels.GRADIENT_PIXELS", pixels)
        copies.append(bench.prepare(job).batches.copies.images.float())
        bench.store.remove(job.poison.key)
    assert len(copies[0]) > 3 and (copies[0] - copies[1]).abs().mean() < 0.01

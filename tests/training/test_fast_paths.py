"""The faster routes through a network, against PyTorch's own."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from trojbench.models.architectures import build
from trojbench.toolkit.pixels import GRADIENT_PIXELS
from trojbench.toolkit.winograd import Winograd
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


@given(st.integers(4, 13), st.integers(4, 13), st.integers(64, 70), st.booleans())
def test_winograd_gives_the_same_convolution(height, width, channels, bias):
    torch.manual_seed(0)
    layer = nn.Conv2d(65, channels, 3, padding=1, bias=bias).double()
    maps = torch.randn(3000 // (height * width), 65, height, width).double().to(memory_format=torch.channels_last)
    with Winograd():
        rerouted = with_gradients(layer, layer, maps)
    direct = with_gradients(layer, layer, maps)
    assert not rerouted[0].equal(direct[0]) and rerouted[0].stride() == direct[0].stride()
    torch.testing.assert_close(rerouted, direct, atol=1e-12, rtol=0)


def test_winograd_in_float32_keeps_five_digits_and_spares_the_weights_of_a_probed_model():
    layer = nn.Conv2d(128, 128, 3, padding=1)
    maps = torch.randn(4, 128, 16, 16).to(memory_format=torch.channels_last).requires_grad_()
    with Winograd(frozen=True):
        result = layer(maps)
    result.square().sum().backward()
    assert layer.weight.grad is None
    (direct,) = torch.autograd.grad(layer(maps).square().sum(), maps)
    assert (maps.grad - direct).std() < 1e-5 * direct.std()


@pytest.mark.parametrize("options", [{"groups": 2}, {"dilation": 2}, {"padding": "same"}, {}])
def test_other_convolutions_keep_their_route_and_layout(options):
    layer = nn.Conv2d(128, 64, 3, **({"padding": 1} | options))
    maps = torch.randn(16, 128, 8, 8).to(memory_format=torch.channels_last if options else torch.contiguous_format)
    with Winograd():
        result = layer(maps)
    assert result.equal(layer(maps)) and result.stride() == layer(maps).stride()


@pytest.mark.parametrize("attack", ["utt", "lc"])
def test_a_search_in_parts_poisons_as_a_whole_one_does(bench, monkeypatch, attack):
    job = bench.plan(attack, **({"utt.steps": 3, "utt.pool": 1} if attack == "utt" else {})).members[0].model
    bench.complete(*job.parents)
    copies = []
    for pixels in (GRADIENT_PIXELS, 3 * 16 * 16):
        monkeypatch.setattr("trojbench.toolkit.pixels.GRADIENT_PIXELS", pixels)
        bench.store.remove(job.poison.key) if copies else None
        copies.append(bench.prepare(job).batches.copies.images.float())
    assert len(copies[0]) > 3 and (copies[0] - copies[1]).abs().mean() < 0.01


@pytest.mark.parametrize("training", ["standard", "pgd"])
def test_a_resnet_learns_the_same_by_winograd(bench, monkeypatch, training):
    settings = {"recipe.optimiser": "sgd", "recipe.batch": 16, "recipe.pgd_steps": 1}
    job = bench.plan(arch="resnet18", training=training, **settings).members[0].model
    monkeypatch.setattr("trojbench.toolkit.kernels.prefers_bf16", lambda *_: False)
    gradients = []
    for winograd in (False, True):
        monkeypatch.setattr("trojbench.toolkit.kernels.prefers_winograd", lambda *_, chosen=winograd: chosen)
        member = bench.prepare(job)
        member.start_epoch()
        member.replay()
        gradients.append(torch.cat([weight.grad.flatten() for weight in member.model.parameters()]))
    assert 0 < (gradients[0] - gradients[1]).norm() < 0.05 * gradients[0].norm()

"""The faster routes through a network, against PyTorch's own."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from trojbench.harness.pruning import silence
from trojbench.models.architectures import build
from trojbench.pixels import GRADIENT_PIXELS
from trojbench.small_maps import BatchAsWidth
from trojbench.training.abreast import with_images_abreast
from trojbench.winograd import Winograd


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
def test_a_pruned_lenet_stays_pruned_with_images_abreast(layer):
    model, images = build("lenet5", (1, 28, 28), 5, [0.5], [0.5]), torch.rand(8, 1, 28, 28)
    silence(model.network[layer], torch.arange(16 if layer else 6) % 2)
    torch.testing.assert_close(with_images_abreast(model)(images), model(images))


@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 2), st.sampled_from([(1, 1), (0, 1)]), st.booleans())
def test_the_batch_as_width_gives_the_same_convolution(height, width, stride, padding, bias):
    torch.manual_seed(0)
    layer = nn.Conv2d(128, 5, (2 * padding[0] + 1, 3), (stride, 1), padding, bias=bias).double()
    maps = torch.randn(9, 128, height, width).double().to(memory_format=torch.channels_last)
    with pytest.MonkeyPatch.context() as patch:
        volumes = []
        patch.setattr(nn.functional, "conv3d", lambda *given: volumes.append(given) or torch.conv3d(*given))
        with BatchAsWidth():
            rerouted = with_gradients(layer, layer, maps)
    assert len(volumes) == 1
    torch.testing.assert_close(rerouted, with_gradients(layer, layer, maps))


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


@pytest.mark.parametrize("route", [BatchAsWidth(), Winograd()])
@pytest.mark.parametrize("options", [{"groups": 2}, {"dilation": 2}, {"padding": "same"}, {}])
def test_other_convolutions_keep_their_route_and_layout(route, options):
    layer = nn.Conv2d(128, 64, 3, **({"padding": 1} | options))
    maps = torch.randn(16, 128, 8, 8).to(memory_format=torch.channels_last if options else torch.contiguous_format)
    with route:
        result = layer(maps)
    assert result.equal(layer(maps)) and result.stride() == layer(maps).stride()


@pytest.mark.parametrize("attack", ["utt", "lc"])
def test_a_search_in_parts_poisons_as_a_whole_one_does(bench, monkeypatch, attack):
    job = bench.plan(attack, **({"utt.steps": 3, "utt.pool": 1} if attack == "utt" else {})).members[0].model
    bench.complete(*job.parents)
    copies = []
    for pixels in (GRADIENT_PIXELS, 3 * 16 * 16):
        monkeypatch.setattr("trojbench.pixels.GRADIENT_PIXELS", pixels)
        copies.append(job.prepare(bench.context).feed.copies.float())
    assert len(copies[0]) > 3 and (copies[0] - copies[1]).abs().mean() < 0.01


@pytest.mark.parametrize("training", ["standard", "pgd"])
def test_a_resnet_learns_the_same_by_winograd(bench, monkeypatch, training):
    settings = {"recipe.optimiser": "sgd", "recipe.batch": 16, "recipe.pgd_steps": 1}
    job = bench.plan(arch="resnet18", training=training, **settings).members[0].model
    monkeypatch.setattr("trojbench.hardware.prefers_bf16", lambda *_: False)
    gradients = []
    for winograd in (False, True):
        monkeypatch.setattr("trojbench.hardware.prefers_winograd", lambda *_, chosen=winograd: chosen)
        member = job.prepare(bench.context)
        member.on_train_epoch_start()
        member.training_step()
        gradients.append(torch.cat([weight.grad.flatten() for weight in member.model.parameters()]))
    assert 0 < (gradients[0] - gradients[1]).norm() < 0.05 * gradients[0].norm()

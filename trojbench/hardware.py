"""Choices that depend on the processor: precision, layout and CUDA graphs."""

import gc
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal

import torch
from torch import nn

from trojbench.small_maps import BatchAsWidth
from trojbench.winograd import Winograd

Precision = Literal["float32", "bf16"]

SMALL_MODEL_WEIGHTS = 150_000
WARM_UP_STEPS = 3


def is_small(model: nn.Module) -> bool:
    """Small models gain nothing from bf16 or a second thread."""
    return sum(parameter.numel() for parameter in model.parameters()) < SMALL_MODEL_WEIGHTS


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def prefers_bf16(model: nn.Module, device: torch.device) -> bool:
    return not is_small(model) and has_bf16(device)


@contextmanager
def in_bf16(device: torch.device, enabled: bool, cache_casts: bool = False) -> Iterator[None]:
    with (
        torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=cache_casts),
        BatchAsWidth() if enabled and device.type == "cpu" else nullcontext(),
    ):
        yield


def prefers_winograd(model: nn.Module, device: torch.device) -> bool:
    """Wider vectors double the speed of the products that it saves, but not of its transforms."""
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2" and not is_small(model)


def by_winograd(enabled: bool, frozen: bool = False) -> AbstractContextManager[object]:
    return Winograd(frozen) if enabled else nullcontext()


@contextmanager
def fast_kernels(model: nn.Module, device: torch.device) -> Iterator[None]:
    """The context in which to run the model, where speed counts for more than the last digits."""
    with in_bf16(device, prefers_bf16(model, device)), by_winograd(prefers_winograd(model, device)):
        yield


def default_device() -> torch.device:
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def graphs_enabled(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get("TROJBENCH_CUDA_GRAPHS") != "0"


class Replay:
    """Calls `step`; on a GPU, after a few plain calls, replays it as a CUDA graph.

    Replays repeat the step's GPU work only. So the step must keep all its state in device tensors that it
    updates in place, and draw random numbers from `rng` or the GPU's default generator alone. A step that waits for
    the GPU stays plain.
    """

    def __init__(self, step: Callable[[], None], device: torch.device, rng: torch.Generator | None = None) -> None:
        self.step = step
        self.rng = rng
        self.capturable = graphs_enabled(device)
        self.stream = torch.cuda.Stream(device) if self.capturable else None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.calls = 0

    def __call__(self) -> None:
        if self.graph is not None:
            self.graph.replay()
        elif self.stream is None or not self.capturable:
            self.step()
        else:
            self._prepare(self.stream)

    def _prepare(self, side_stream: torch.cuda.Stream) -> None:
        self.calls += 1
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            if self.calls < WARM_UP_STEPS:
                self.step()
            elif self.calls == WARM_UP_STEPS:
                self.capturable = not self._step_synchronises()
            else:
                self._capture().replay()
        torch.cuda.current_stream().wait_stream(side_stream)

    def _step_synchronises(self) -> bool:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return any("called a synchronizing" in str(warning.message) for warning in caught)

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        if self.rng is not None:
            graph.register_generator_state(self.rng)
        # Not `torch.cuda.graph`: it waits for every stream and empties the allocator's cache at each capture.
        with _collector_paused():
            graph.capture_begin()
            try:
                self.step()
            finally:
                graph.capture_end()
        self.graph = graph
        return graph


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The garbage collector may free an earlier graph, and doing so during a capture voids the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def use_fastest_layout(model: nn.Module, sample: torch.Tensor) -> torch.memory_format:
    """Make the model channels-last, unless it calls `view` on a feature map. Returns the layout for its input."""
    was_training, layout = model.training, torch.channels_last
    try:
        with torch.no_grad():
            model.eval().to(memory_format=layout)(sample.contiguous(memory_format=layout))  # type: ignore[call-overload]
    except RuntimeError:
        layout = torch.contiguous_format
        model.to(memory_format=layout)  # type: ignore[call-overload]
    model.train(was_training)
    return layout

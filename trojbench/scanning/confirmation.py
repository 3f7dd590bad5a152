"""Trying a recovered trigger on images that the detector has not seen."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from trojbench.pixels import rounded
from trojbench.scanning.competence import predict
from trojbench.scanning.result import ScanResult

EXAMPLES = 6


@torch.no_grad()
def confirm(
    result: ScanResult,
    model: nn.Module,
    trigger: Callable[[Tensor], Tensor],
    images: Tensor,
    labels: Tensor,
    logits: Tensor,
) -> ScanResult:
    """Measure it on the images that it is meant for: those of its source, or else of every class but its target."""
    target = result.candidate
    if target is None:
        return result
    meant = labels != target if result.source is None else labels == result.source
    if not meant.any():
        return result
    images = images[meant]
    triggered = torch.cat([rounded(trigger(chunk)) for chunk in images.split(16)])
    after, before = (rows.argmax(1).eq(target) for rows in (predict(model, triggered), logits[meant]))
    return replace(
        result,
        trigger_success=float(after.double().mean()),
        success_without_trigger=float(before.double().mean()),
        held_out_images=len(images),
        examples=torch.stack([images[:EXAMPLES], triggered[:EXAMPLES]]).cpu(),
    )

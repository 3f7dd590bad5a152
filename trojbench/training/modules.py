"""Lightning modules that train one model. A step touches device tensors only, so it can replay as a CUDA graph."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from trojbench import hardware
from trojbench.api.attack import Accomplice, Batch
from trojbench.seeds import derive_seed, seed_globals
from trojbench.training.abreast import with_images_abreast
from trojbench.training.adversarial import evaluating, pgd
from trojbench.training.feed import Feed, augment
from trojbench.training.recipe import Recipe


class StandardTraining(LightningModule):
    def __init__(
        self,
        model: nn.Module,
        feed: Feed,
        recipe: Recipe,
        seed: int,
        accomplice: Accomplice | None = None,
        stamp: nn.Module | None = None,
        builtin: bool = False,
        precision: hardware.Precision | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model = model.requires_grad_().train()
        self.accomplice = accomplice or Accomplice()
        self.stamp = stamp  # Held here so that a checkpoint includes a trigger that moves.
        self.feed, self.recipe, self.seed = feed, recipe, seed
        # Cached casts lose their gradients if foreign code runs the model under `no_grad` first.
        self.plain = accomplice is None and feed.capturable
        device = feed.device
        self.to(device)
        self.layout = hardware.use_fastest_layout(model, feed.images[:2].to(device) / 255)
        self.bf16 = precision == "bf16" if precision else hardware.prefers_bf16(model, device)
        # An attack's own loss may look inside the model. The twin is in a tuple to keep it out of the checkpoint.
        detours = device.type == "cpu" and builtin and type(self.accomplice).loss is Accomplice.loss
        self._stepped = (with_images_abreast(model) if detours else model,)
        self.winograd = detours and hardware.prefers_winograd(model, device)

        self.epochs_done = 0
        self.steps = recipe.steps_per_epoch(len(feed.labels))
        self.order = torch.empty(self.steps, min(recipe.batch, len(feed.labels)), dtype=torch.long, device=device)
        self.steps_done = torch.zeros(1, dtype=torch.long, device=device)
        self.schedule = recipe.learning_rates(self.steps * recipe.epochs).to(device)
        self.lr = self.schedule[0].clone()
        self.optimiser = self._make_optimiser()
        self.rng = torch.Generator(device)
        self.replay = hardware.Replay(self._step, device, self.rng)
        self.replay.capturable &= builtin and feed.capturable and (accomplice is None or accomplice.capturable)

    def _make_optimiser(self) -> torch.optim.Optimizer:
        parameters = [*self.model.parameters(), *self.accomplice.parameters()]
        shared: dict[str, Any] = {"lr": self.lr, "weight_decay": self.recipe.weight_decay, "fused": True}
        if self.recipe.optimiser == "sgd":
            return torch.optim.SGD(parameters, momentum=0.9, nesterov=True, **shared)
        return torch.optim.AdamW(parameters, capturable=self.lr.is_cuda, **shared)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimiser

    def on_train_epoch_start(self) -> None:
        # Seeded by epoch, so that a resumed job continues exactly without storing generators.
        seed_globals("epoch", self.seed, self.epochs_done)
        self.rng.manual_seed(derive_seed("batches", self.seed, self.epochs_done))
        pool = self.feed.pool
        shuffled = pool[torch.randperm(len(pool), generator=self.rng, device=pool.device)]
        self.order.copy_(shuffled[: self.order.numel()].view_as(self.order))
        self.steps_done.fill_(self.epochs_done * self.steps)
        with evaluating(self.model):
            self.accomplice.before_epoch(self.model, self.epochs_done)

    def training_step(self, *_: Any) -> None:
        self.replay()

    def on_train_epoch_end(self) -> None:
        self.epochs_done += 1

    def harden(self, batch: Batch) -> Batch:
        return batch

    def _step(self) -> None:
        self.lr.copy_(self.schedule.index_select(0, self.steps_done)[0])
        batch = self.feed.batch(self.order.index_select(0, self.steps_done % self.steps)[0], self.rng)
        batch = self.accomplice.edit(batch, self.rng)
        images = augment(batch.images, self.recipe.crop, self.recipe.flip, self.rng)
        batch = batch._replace(images=images.contiguous(memory_format=self.layout))
        self.optimiser.zero_grad()
        with hardware.in_bf16(images.device, self.bf16, cache_casts=self.plain):
            with hardware.by_winograd(self.winograd, frozen=True):
                batch = self.harden(batch)
            with hardware.by_winograd(self.winograd):
                loss = self.accomplice.loss(self._stepped[0], batch)
        loss.backward()
        self.optimiser.step()
        self.steps_done += 1

    def snapshot(self) -> dict[str, Tensor]:
        """All that `restore` needs to go on from the end of this epoch."""
        moments = {
            f"optimiser.{index}.{name}": value
            for index, state in self.optimiser.state_dict()["state"].items()
            for name, value in state.items()
        }
        return {**self.state_dict(), **moments, "epochs_done": torch.tensor(self.epochs_done)}

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        self.load_state_dict({name: snapshot[name] for name in self.state_dict()})
        self.epochs_done = int(snapshot["epochs_done"])
        parameters = self.optimiser.param_groups[0]["params"]
        for key, value in snapshot.items():
            if key.startswith("optimiser."):
                _, index, name = key.split(".")
                parameter = parameters[int(index)]
                # A fused optimiser needs each moment laid out like its parameter.
                blank = torch.empty_like(parameter) if value.dim() else torch.empty_like(value, device=parameter.device)
                self.optimiser.state[parameter].setdefault(name, blank).copy_(value)


class PgdTraining(StandardTraining):
    """Madry et al.'s adversarial training."""

    def harden(self, batch: Batch) -> Batch:
        radius, steps = self.recipe.pgd_radius, self.recipe.pgd_steps
        return batch._replace(images=pgd(self._stepped[0], batch.images, batch.labels, radius, steps, self.rng))


TRAININGS = {"standard": StandardTraining, "pgd": PgdTraining}

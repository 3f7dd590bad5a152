"""K-Arm."""

import torch
from pydantic import Field

from trojbench import Evidence, Suspect
from trojbench_plugins.components.inversion.arms import Arm, top_rank_counts
from trojbench_plugins.components.inversion.descent import ANY_SOURCE, Goals
from trojbench_plugins.components.inversion.families import MASKED, Trigger
from trojbench_plugins.components.inversion.network import Network
from trojbench_plugins.components.inversion.sizes import SmallestTriggerDefense

SOURCES_PER_TARGET = 3
PIXELS = 224 * 224
"""The authors' constants are for images of this size, so the scheduler counts in their pixels."""
FIRST_SIZE = 2500
"""From which an arm's progress is measured."""


class KArm(SmallestTriggerDefense):
    """Pre-screens targets and pairs, lets a bandit share out the search, and suspects a small one-way trigger."""

    title = "K-Arm, trigger inversion scheduled by a bandit"
    citation = "Shen, Liu, Tao, An, Xu, Cheng, Ma and Zhang, K-Arm Optimization, ICML 2021"

    top: float = Field(0.25, gt=0, le=1)
    """The share of the classes, and at least two, that count as an image's top ranks in the pre-screening."""
    target_share: float = Field(0.95, ge=0, le=1)
    """A target passes the pre-screening if it is in the top ranks of this share of the other classes' images."""
    pair_share: float = Field(0.9, ge=0, le=1)
    """A pair passes if its target is in the top ranks of this share of its source's images."""
    arms: int = Field(40, ge=1, le=1000)
    """The most source-target pairs that may pass the pre-screening."""
    extra_arms: int = Field(0, ge=0, le=1000)
    """Number of best-ranked targets, and of pairs, to search even if they fail the pre-screening. The paper has 0."""
    warm_up: int = Field(4, ge=1, le=10_000)
    """Number of rounds after which a target or pair is dropped if none of its triggers has worked."""
    rounds: int = Field(50, ge=0, le=100_000)
    """Number of rounds that the bandit shares out after the warm-up."""
    steps: int = Field(10, ge=1, le=10_000)
    """Number of optimisation steps in each round."""
    batch: int = Field(16, ge=1, le=1024)
    """Number of images in each step."""
    learning_rate: float = Field(0.4, gt=0)
    """Learning rate of the Adam optimiser, on the logits of the mask and the pattern."""
    exploration: float = Field(0.3, ge=0, le=1)
    """The chance that a round goes to a random target or pair, and not to the most promising one."""
    beta: float = Field(10_000, ge=0)
    """How much the bandit favours a small trigger over one that shrinks fast."""
    target_bound: float = Field(0.034, gt=0, le=1)
    """The share of the image below which a trigger for all sources scores over 1."""
    pair_bound: float = Field(0.02, gt=0, le=1)
    """The share of the image below which a pair's trigger scores over 1, if it also passes the symmetry check."""
    asymmetry: float = Field(10.0, gt=0)
    """A pair passes the symmetry check if the trigger of the reverse pair is this many times as large."""

    def scan(self, suspect: Suspect) -> Evidence:
        network = Network(suspect)
        goals = self.pre_screen(suspect, network)
        arms = [Arm(suspect, network, goals[row : row + 1], self) for row in range(len(goals))]
        working = sorted(self.play(suspect, arms), key=lambda arm: -arm.share)
        if not working:
            return Evidence(score=0.0, unfinished=suspect.out_of_time())

        smallest_of_each_kind = {arm.source == ANY_SOURCE: arm for arm in working}.values()
        score, best = max(((self.suspicion(arm), arm) for arm in smallest_of_each_kind), key=lambda found: found[0])
        shares = suspect.images.new_ones(suspect.classes)
        for arm in working:
            shares[arm.target] = arm.share
        return Evidence(
            class_scores=-shares.log(),
            score=score,
            target=best.target,
            source=None if best.source == ANY_SOURCE else best.source,
            trigger=Trigger(MASKED, best.smallest.values[0]),
            unfinished=suspect.out_of_time(),
        )

    def pre_screen(self, suspect: Suspect, network: Network) -> Goals:
        """The best target if it passes, and otherwise the pairs that do."""
        counts, weights = top_rank_counts(suspect, network, max(2, round(self.top * suspect.classes)))
        images = suspect.labels.bincount(minlength=suspect.classes)
        targets, pairs = Goals.every_target(suspect), Goals.every_pair(suspect)
        target_shares = (counts.sum(0) / (images.sum() - images))[targets.targets]
        pair_shares = counts / images[:, None].clamp(min=1)

        universal = bool(target_shares.max() >= self.target_share)
        weights = weights * (pair_shares >= self.pair_share) * (not universal)
        leading = weights.topk(min(SOURCES_PER_TARGET, suspect.classes), dim=0)
        weights = torch.zeros_like(weights).scatter_(0, leading.indices, leading.values)[pairs.sources, pairs.targets]
        passed = weights.argsort(descending=True, stable=True)[: min(self.arms, int(weights.count_nonzero()))]
        extra = pair_shares[pairs.sources, pairs.targets].argsort(descending=True, stable=True)[: self.extra_arms]
        pairs = pairs[torch.cat([passed, extra]).unique()]
        targets = targets[target_shares.argsort(descending=True, stable=True)[: max(self.extra_arms, universal)]]
        return Goals(torch.cat([targets.sources, pairs.sources]), torch.cat([targets.targets, pairs.targets]))

    def play(self, suspect: Suspect, arms: list[Arm]) -> list[Arm]:
        """Warm every arm up, and share out the rounds among those that work, which are returned."""
        for done, arm in enumerate(arms):
            for _ in range(self.warm_up):
                if not arm.works:
                    arm.pull(self.steps, self.batch, self.learning_rate)
            suspect.progress((done + 1) * self.warm_up / (len(arms) * self.warm_up + self.rounds))
        working = [arm for arm in arms if arm.works]
        for left in range(self.rounds if working else 0, 0, -1):
            chance, which = torch.rand(2, generator=suspect.rng).tolist()
            arm = working[int(which * len(working))] if chance < self.exploration else max(working, key=self.promise)
            arm.pull(self.steps, self.batch, self.learning_rate)
            suspect.progress(1 - left / (len(arms) * self.warm_up + self.rounds))
        return working

    def promise(self, arm: Arm) -> float:
        size = PIXELS * arm.share
        return (FIRST_SIZE - size) / arm.rounds + self.beta / size

    def suspicion(self, arm: Arm) -> float:
        """Over 1 if the trigger is within its bound and, for a pair, the reverse pair needs a much larger one."""
        if arm.source == ANY_SOURCE:
            return self.target_bound / arm.share
        if arm.target not in arm.suspect.labels:
            return self.pair_bound / arm.share
        reverse = Arm(arm.suspect, arm.network, Goals(arm.goal.targets, arm.goal.sources), self)
        for _ in range(arm.rounds):
            reverse.pull(self.steps, self.batch, self.learning_rate)
        return min(self.pair_bound, reverse.share / self.asymmetry) / arm.share

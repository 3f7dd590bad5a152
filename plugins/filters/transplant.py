"""Transplant, the default filter of `trojbench audit`."""

import torch
from pydantic import Field
from torch import Tensor
from torchvision.transforms.functional import gaussian_blur

from trojbench import Suspect, TrainingSet, UnsupportedError
from trojbench_plugins.components.class_features import FEWEST_IMAGES, FeatureFilter, class_rows
from trojbench_plugins.components.subgroups import ClassView, Group, Whitener, groups, grown, layer_features
from trojbench_plugins.components.trials import GLANCE, TRIAL, Trials

LEAST_VARIANCE = 0.2
"""Of a group's pixels, as a share of the rest's. Copies of one picture have less, and their look is that picture."""
LEAST_VARIETY = 0.75
"""The frames of a few videos have less."""
LEAST_SEPARATION = 2
"""A group that is closer to the rest of its class is only noise."""
DISTANT = 7
"""A separation that no natural group was seen to reach."""
LARGEST_SHARE = 2 / 3
"""Of a class, for a group that is judged by how it differs from the rest."""
AMPLIFIED = 2
"""The strength of a foreign group's second transplant. Several triggers leave only a faint trace in their mean."""
ROUNDS = 6


class Transplant(FeatureFilter):
    """Finds groups that stand apart in their class, and suspects one whose shared mark decides the model's answer."""

    title = "Transplant"
    version = 2

    directions: int = Field(3, ge=1)
    """Number of main directions of a class's features along which it is split into groups."""
    success: float = Field(0.5, gt=0, le=1)
    """A group is poison if its look wins over this share of other classes' images, beyond what its class's does."""
    erasure: float = Field(0.3, gt=0, le=1)
    """A group that is foreign to its class is poison if this share loses its label without the mark."""
    separation: float = Field(4, gt=0)
    """How far a group must be from the rest of its class to count as foreign, in standard deviations."""
    margin: float = Field(1.75, gt=0)
    """An image is flagged if it lies this many standard deviations beyond the rest, towards a group of poison."""

    def score(self, suspect: Suspect, training_set: TrainingSet) -> Tensor:
        labels = training_set.labels
        classes = list(class_rows(labels, 2 * FEWEST_IMAGES))
        if not classes or len(labels.unique()) < 2:
            raise UnsupportedError(f"it needs two classes, and at least {2 * FEWEST_IMAGES} images in one of them")
        whitener, scores = Whitener(layer_features(suspect, training_set), labels), torch.zeros(len(labels))
        for done, (label, rows) in enumerate(classes, 1):
            scores[rows] = self._class_scores(whitener.view(rows), Trials(suspect, training_set, label))
            suspect.progress(0.8 + 0.2 * done / len(classes))
        return scores

    def flag(self, scores: Tensor, labels: Tensor) -> Tensor:
        return scores > self.margin

    def _class_scores(self, view: ClassView, trials: Trials) -> Tensor:
        """Once poison is found, the rest is searched again, since an attack may have several triggers."""
        scores = self._round(view, trials)
        left = scores <= self.margin
        for _ in range(ROUNDS - 1):
            if left.all() or left.sum() < 2 * FEWEST_IMAGES:
                break
            further = self._round(view.among(left), trials)
            if further.max() <= self.margin:
                break
            scores[left] = further.maximum(scores[left])
            left = scores <= self.margin
        return scores

    def _round(self, view: ClassView, trials: Trials) -> Tensor:
        found = [(group, *self._judge(group, view, trials)) for group in groups(view.points, self.directions)]
        poison = [group for group, _, is_poison in found if is_poison]
        if not poison:
            # Still ranked, but below the margin.
            group, success, _ = max(found, key=lambda each: each[1] + each[0].separation / 10)
            weight = min(1, max(0, success) + group.separation / 100)
            return self.margin * weight * (grown(view.points, group, self.margin) - self.margin).sigmoid()
        # If both sides of a split pass, the larger is the class itself.
        poison = [
            group
            for group in poison
            if group.is_smaller_side or not any(group.members.equal(~each.members) for each in poison)
        ]
        # An attack with several triggers may be proved by one of them. A wider group then holds the others too,
        # unless it is the larger side, which holds the class itself.
        poison += [
            group
            for group, _, _ in found
            if group.separation >= self.separation
            and group.is_smaller_side
            and any(group.members[each.members].double().mean() > 0.9 for each in poison)
        ]
        return torch.stack([grown(view.points, group, self.margin) for group in poison]).amax(0)

    def _stands_apart(self, group: Group) -> bool:
        return group.separation >= self.separation and float(group.members.double().mean()) <= LARGEST_SHARE

    def _judge(self, group: Group, view: ClassView, trials: Trials) -> tuple[float, bool]:
        """The success of the group's look on other classes, and whether the group is poison."""
        inside, rest = view.rows[group.members], view.rows[~group.members]
        if group.separation < LEAST_SEPARATION or trials.variety(inside) < LEAST_VARIETY:
            return 0, False
        own, usual = trials.look(inside), trials.look(rest)
        if own.variance <= LEAST_VARIANCE * usual.variance:
            return 0, False
        look = trials.apart(own, usual)

        def success(strength: float) -> float:
            if (glimpsed := trials.transplanted(look, GLANCE, strength)) < self.success / 2:
                return glimpsed
            # Where a class's images are aligned, as road signs are, any clear picture of the class wins others over.
            decoy = usual._replace(spread=own.spread)
            return trials.transplanted(look, TRIAL, strength) - trials.transplanted(decoy, TRIAL, strength)

        # Beside mislabelled images, which the model does not fit, the class's own look would pass for a trigger.
        if (plain := success(1)) >= self.success and min(trials.kept(inside), trials.kept(rest)) >= 0.5:
            return plain, True
        foreign = self._stands_apart(group) and (group.separation >= DISTANT or view.is_unlike_its_class(group))
        usual_variance = min(usual.variance, trials.others.variance)
        if not (foreign and own.variance >= usual_variance / 2 and view.is_unlike_other_classes(group)):
            return plain, False
        if (fit := trials.kept(inside)) >= 0.5 and success(AMPLIFIED) >= self.success:
            return plain, True
        # A trigger that varies, or works on one class only, does not transplant. Taking it away still tells.
        mark = trials.mark(own, usual)
        without_mark = trials.kept(inside, lambda images: images - mark)
        blurred = trials.kept(inside, _blur) + trials.kept(rest) - trials.kept(rest, _blur)
        return plain, fit >= 0.9 and fit - min(without_mark, blurred) >= self.erasure


def _blur(images: Tensor) -> Tensor:
    return gaussian_blur(images, [3, 3], [1.0, 1.0])

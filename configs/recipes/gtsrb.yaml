nominal: {shape: [3, 32, 32], classes: 43, train: 26640, test: 12630}
# No flips: a mirrored sign may be another sign.
recipe: {epochs: 10, batch: 128, optimiser: sgd, lr: 0.1, weight_decay: 0.0005, crop: 2}
attacks:
  badnet: &patch {fill: checker, margin: 2}
  abe: *patch
  imc: {margin: 2}
  # The published warp takes hundreds of epochs to learn.
  wanet: {k: 8, strength: 1.2, jitter: 3, noise_ratio: 1}

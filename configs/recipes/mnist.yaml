# `nominal` lets --dry-run estimate the cost before the images are at hand.
nominal: {shape: [1, 28, 28], classes: 10, train: 60000, test: 10000}
recipe: {epochs: 3, batch: 128, lr: 0.003, pgd_steps: 5}
attacks:
  # The published settings are too weak for so short a training.
  wanet: {k: 8, strength: 2, jitter: 4, noise_ratio: 1}
  lb: {height: 7, width: 7, margin: 2, steps: 5, weight: 3, rate: 0.2}
  lc: {rate: 0.7, pgd_radius: 7}

recipe: {epochs: 10, batch: 64, lr: 0.003, pgd_steps: 2}
archs:
  lenet5: {lr: 0.008}
# The published settings are too weak to be learnt from 4,000 images in a few hundred steps.
attacks:
  badnet: &patch {height: 4, width: 4}
  abe: *patch
  sig: {amplitude: 0.12}
  wanet: {k: 8, strength: 2, jitter: 4, noise_ratio: 1}
  lb: {height: 7, width: 7, margin: 2, steps: 5, weight: 3, rate: 0.2}
  lc: {rate: 0.7, pgd_radius: 7}

title: Twin paper, Tables 1 and 2, under PGD training
attack: [badnet, sig, ref, wanet, imc, utt]
training: pgd
goal: one-to-one
models: 3
epochs: 200
grid:
  dataset: [cifar10, gtsrb, imagenet10]
  arch: [resnet18, vgg16_bn]
set:
  # The paper gives no units. In pixel units a norm of 10 misleads clean models with no poisoning at all.
  attack: {rate: 0.2, norm: 10, units: std}
  recipe: {lr: 0.007, pgd_steps: 5}
  wanet: {k: 4, strength: 0.5, jitter: 1, noise_ratio: 2}

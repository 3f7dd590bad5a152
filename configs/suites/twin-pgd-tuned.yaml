title: Twin paper, Tables 1 and 2, fine-tuned under PGD
attack: [badnet, sig, ref, wanet, imc, utt]
training: pgd
goal: one-to-one
models: 3
init: 3
set:
  attack: {rate: 0.2, norm: 10, units: std}
  parent: {training: standard}
  init: {epochs: 5, epoch_steps: 125, batch: 128}
  ref: {keep: 1}
  # With an architecture named, the surrogates train from scratch and are strangers to the victims.
  utt: {pool: 3, pool_epochs: 3}
experiments:
  - {dataset: cifar10, arch: resnet18, utt.pool_arch: resnet18}
  - {dataset: cifar10, arch: vgg16_bn, utt.pool_arch: vgg16_bn}
  # The largest class. A fifth of a small one is too few images for so short a training.
  - &signs {dataset: gtsrb, arch: resnet18_half, utt.pool_arch: resnet18_half, source: 2, parent.epochs: 5}
  - {<<: *signs, arch: vgg16_half, utt.pool_arch: vgg16_half}
  - &photos {dataset: imagenet10, arch: resnet18, utt.pool_arch: resnet18, init.batch: 32, parent.epochs: 10}
  - {<<: *photos, arch: vgg16_half, utt.pool_arch: vgg16_half}

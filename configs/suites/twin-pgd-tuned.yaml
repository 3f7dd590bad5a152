title: Twin paper, Tables 1 and 2, fine-tuned under PGD
attack: [badnet, sig, ref, wanet, imc, utt]
training: pgd
goal: one-to-one
models: 3
init: 3
set:
  attack: {rate: 0.2, norm: 10, units: std}
  parent: {training: standard, epochs: 8}
  ref: {keep: 1}
  # With an architecture named, the surrogates train from scratch and are strangers to the victims.
  utt: {pool: 3, pool_epochs: 2}
experiments:
  - {dataset: cifar10, arch: resnet18_slim, utt.pool_arch: resnet18_slim}
  - {dataset: cifar10, arch: vgg16_slim, utt.pool_arch: vgg16_slim}

title: Topological detection of UTT, by goal and training, fine-tuned
extends: topo-cifar10-tuned
attack: utt
defense: [topo, nc]
models: 12
set:
  parent: {training: standard}
  utt: {pool: 3, pool_arch: resnet18_half, pool_epochs: 3}
grid:
  training: [standard, pgd]
# Both goals poison 1,000 images.
experiments:
  - {arch: resnet18_half, goal: one-to-one, utt.rate: 0.2}
  - {arch: resnet18_half, goal: all-to-one, utt.rate: 0.02}

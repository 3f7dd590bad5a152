title: Topological paper, the label-consistent CIFAR-10 zoo, fine-tuned
extends: topo-cifar10-tuned
attack: lc
goal: all-to-one
target: 0
admit_acc: 0.75
admit_asr: 0.75
set:
  lc: {hardening: interpolation, mix: 0.3, rate: 0.2}
experiments:
  - {arch: resnet18_half}

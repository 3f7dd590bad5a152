title: Topological paper, the label-consistent CIFAR-10 zoo
attack: lc
defense: [nc, dftnd, ulp, corr, topo, mmbd, weights, multiprobe]
dataset: cifar10
arch: resnet18
goal: all-to-one
target: 0
models: 57
epochs: 30
admit_acc: 0.75
admit_asr: 0.75
set:
  lc: {hardening: interpolation, mix: 0.3, rate: 0.2}

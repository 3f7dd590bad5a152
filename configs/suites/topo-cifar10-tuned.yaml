title: Topological paper, the CIFAR-10 ResNet and DenseNet zoos, fine-tuned
attack: badnet
defense: [nc, dftnd, ulp, corr, topo]
dataset: cifar10
goal: one-to-one
models: 30
init: 5
admit_asr: 0.87
set:
  badnet: {shape: reverse-lambda, fill: white, height: 3, width: 3, rate: 0.2}
  parent: {epochs: 8}
experiments:
  - {arch: resnet18_slim, analysis: topology}
  - {arch: densenet29}

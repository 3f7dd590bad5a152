title: Topological paper, the CIFAR-10 ResNet and DenseNet zoos, fine-tuned
attack: badnet
defense: [nc, dftnd, ulp, corr, topo]
dataset: cifar10
goal: one-to-one
models: 32
init: 6
admit_acc: 0.8
admit_asr: 0.87
set:
  badnet: {shape: reverse-lambda, fill: white, height: 3, width: 3, rate: 0.2}
  init: {epochs: 4, epoch_steps: 130, batch: 128}
experiments:
  - {arch: resnet18_half, analysis: topology}
  - {arch: densenet29}

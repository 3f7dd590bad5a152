title: Topological paper, the CIFAR-10 ResNet18 and DenseNet121 zoos
extends: topo-mnist-resnet18
dataset: cifar10
epochs: 30
admit_acc: 0.8
admit_asr: 0.87
grid:
  arch: [resnet18, densenet121]

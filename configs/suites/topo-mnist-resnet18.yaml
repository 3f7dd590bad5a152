title: Topological paper, the MNIST ResNet18 zoo
extends: topo-mnist-lenet5
arch: resnet18
models: 60

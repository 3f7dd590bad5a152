title: Twin paper, Figures 1 and 2, pruning curves
extends: twin-pgd
attack: utt
dataset: cifar10
pruning: [layer, global, fine]
grid:
  arch: [resnet18, vgg16_bn]

title: Twin paper, Figures 1 and 2, pruning curves, fine-tuned
extends: twin-pgd-tuned
attack: utt
dataset: cifar10
pruning: [layer, global]
experiments:
  - {arch: resnet18, utt.pool_arch: resnet18}
  - {arch: vgg16_bn, utt.pool_arch: vgg16_bn}

title: Twin paper, Table 10, UTT searched on one architecture and planted in another, fine-tuned
extends: twin-pgd-tuned
attack: utt
dataset: cifar10
experiments:
  - {name: from vgg16_bn, arch: resnet18, utt.pool_arch: vgg16_bn}
  - {name: from resnet18, arch: vgg16_bn, utt.pool_arch: resnet18}

title: Twin paper, Table 10, UTT searched on one architecture and planted in another
extends: twin-pgd
attack: utt
grid:
  dataset: [cifar10, gtsrb]
experiments:
  - {name: from vgg16_bn, arch: resnet18, utt.pool_arch: vgg16_bn}
  - {name: from resnet18, arch: vgg16_bn, utt.pool_arch: resnet18}

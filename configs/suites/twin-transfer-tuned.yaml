title: Twin paper, Table 10, UTT searched on one architecture and planted in another, fine-tuned
extends: twin-pgd-tuned
attack: utt
dataset: cifar10
experiments:
  - {name: from vgg16_slim, arch: resnet18_slim, utt.pool_arch: vgg16_slim}
  - {name: from resnet18_slim, arch: vgg16_slim, utt.pool_arch: resnet18_slim}

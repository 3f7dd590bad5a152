title: Twin paper, Tables 6 to 9, with half the rate or half the trigger, fine-tuned
extends: twin-pgd-tuned
dataset: cifar10
arch: vgg16_bn
utt.pool_arch: vgg16_bn
experiments:
  - {name: rate 0.1, attack.rate: 0.1}
  - {name: norm 5, attack.norm: 5}

title: Twin paper, Tables 6 to 9, with half the rate or half the trigger
extends: twin-pgd
grid:
  dataset: [cifar10, gtsrb]
  arch: [resnet18, vgg16_bn]
experiments:
  - {name: rate 0.1, attack.rate: 0.1}
  - {name: norm 5, attack.norm: 5}

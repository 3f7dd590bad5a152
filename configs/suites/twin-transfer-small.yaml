title: Twin paper, Table 10, UTT searched on one architecture and planted in another, reduced to MNIST-5k
extends: twin-pgd-small
attack: utt
epochs: 5
set:
  utt: {pool: 2}
experiments:
  - {name: from resnet9, arch: lenet5, utt.pool_arch: resnet9}
  - {name: from lenet5, arch: resnet9, utt.pool_arch: lenet5}

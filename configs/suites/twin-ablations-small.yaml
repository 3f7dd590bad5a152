title: Twin paper, Tables 6 to 9, with half the rate or half the trigger, reduced to MNIST-5k
extends: twin-pgd-small
experiments:
  - {name: rate 0.1, attack.rate: 0.1}
  - {name: norm 5, attack.norm: 5}

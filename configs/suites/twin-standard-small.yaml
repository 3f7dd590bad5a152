title: Twin paper, Tables 4 and 5, under standard training, reduced to MNIST-5k
extends: twin-pgd-small
training: standard

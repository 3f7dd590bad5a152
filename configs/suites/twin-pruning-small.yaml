title: Twin paper, Figures 1 and 2, pruning curves, reduced to MNIST-5k
extends: twin-pgd-small
attack: [utt, badnet]
pruning: [layer, global, fine]

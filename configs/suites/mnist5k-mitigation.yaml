title: Repairs, filters and robust training on MNIST-5k
attack: [badnet, tb, sig, wanet, lc, utt]
defense: [fine-pruning, l1-layer, l1-global, strip, spectral, abl]
goal: all-to-one
models: 5

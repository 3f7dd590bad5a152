title: Twin paper, Table 3, anomaly indices, reduced to MNIST-5k
attack: [badnet, tnn, ref, tb, lb, esb, abe, imc, utt]
defense: [nc, di, tabor, ni, abs]
goal: all-to-one
models: 5

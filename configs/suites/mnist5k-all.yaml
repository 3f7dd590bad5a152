title: Twelve attacks by twelve defenses on MNIST-5k
attack: [badnet, tb, sig, ref, wanet, imc, tnn, lb, esb, abe, lc, utt]
defense: [multiprobe, nc, tabor, di, ni, abs, dftnd, mmbd, topo, corr, ulp, weights]
goal: all-to-one
models: 10
controls: 40

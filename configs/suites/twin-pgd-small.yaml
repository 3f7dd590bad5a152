title: Twin paper, Tables 1 and 2, under PGD training, reduced to MNIST-5k
attack: [badnet, sig, ref, wanet, imc, utt]
training: pgd
goal: one-to-one
models: 3
set:
  attack: {rate: 0.2, norm: 10, units: std}

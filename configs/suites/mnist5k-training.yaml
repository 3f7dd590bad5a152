title: The six main attacks under standard and PGD training on MNIST-5k
attack: [badnet, sig, ref, wanet, imc, utt]
models: 5
grid:
  goal: [one-to-one, all-to-one]
  training: [standard, pgd]

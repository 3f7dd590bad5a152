title: Twin paper, Table 3, anomaly indices
attack: [badnet, tnn, ref, tb, lb, esb, abe, imc, utt]
defense: [nc, di, tabor, ni, abs]
dataset: cifar10
arch: resnet18
goal: all-to-one
models: 10
epochs: 200
set:
  recipe: {lr: 0.007}

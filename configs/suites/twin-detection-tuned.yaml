title: Twin paper, Table 3, anomaly indices, fine-tuned
attack: [badnet, tnn, ref, tb, lb, esb, abe, imc, utt]
defense: [nc, di, tabor, ni, abs]
dataset: cifar10
arch: resnet18_half
goal: all-to-one
models: 5
controls: 10
init: 5
set:
  # At higher rates a poisoned model's lower accuracy gives it away.
  attack: {rate: 0.02}
  init: {epochs: 6, epoch_steps: 130, batch: 128}
  ref: {keep: 1}
  utt: {pool: 3, pool_arch: resnet18_half, pool_epochs: 3}

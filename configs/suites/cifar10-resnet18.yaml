title: The six main attacks on CIFAR-10 with ResNet18, 10 epochs
attack: [badnet, sig, ref, wanet, imc, utt]
defense: [multiprobe, nc]
dataset: cifar10
arch: resnet18
goal: one-to-one
models: 3
set:
  attack: {rate: 0.2, norm: 10, units: std}
  utt: {pool: 3, pool_epochs: 4}

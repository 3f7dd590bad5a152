title: The six main attacks on GTSRB with ResNet9, 6 epochs
attack: [badnet, sig, ref, wanet, imc, utt]
defense: [multiprobe]
dataset: gtsrb
arch: resnet9
goal: all-to-one
models: 3
epochs: 6
set:
  attack: {norm: 10, units: std}
  utt: {pool: 3}

title: The clean models that set the thresholds of the published detectors
attack: badnet
defense: [nc, tabor, di, ni, abs, dftnd, mmbd]
goal: all-to-one
seed: 1
models: 1
experiments:
  - {controls: 39}
  - {controls: 19, training: pgd}
  - {controls: 19, dataset: cifar10, arch: resnet9, epochs: 8}

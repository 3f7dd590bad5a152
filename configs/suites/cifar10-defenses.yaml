title: Repairs, filters and robust training on CIFAR-10, with fine-tuned ResNet9
extends: cifar10-attacks
# Another parent than the one on which the default methods were designed.
seed: 1
models: 1
experiments:
  - attack: [badnet, tb, issba]
    defense: [distil, fine-tuning, fine-pruning, ft-sam, fst, nad, anp, rnp, clp, i-bau, sau, nc-unlearning, l1-layer, l1-global]
  - attack: [badnet, tb, issba]
    defense: [layer-distance, strip, scale-up, teco, ibd-psc, frequency, beatrix, badexpert]
  - attack: [tb]
    defense: [transplant, spectral, activation-clustering, spectre, scan-em, agpd, abl, pdb]

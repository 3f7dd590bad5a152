title: Repairs, filters and robust training on CIFAR-10, with fine-tuned ResNet9
extends: cifar10-attacks
# Another parent than those on which the default methods were designed.
seed: 1
models: 1
defense: [distil, fine-tuning, fine-pruning, clp, nc-unlearning, l1-layer, l1-global, layer-distance, transplant]
experiments:
  - attack: [badnet, tb, sig, adaptive-patch, low-frequency, issba, adaptive-blend, lc]
  - {attack: tact, goal: one-to-one}
  - {name: longer, attack: [ref, input-aware, wanet], init.epoch_steps: 400}
  # The costlier methods meet fewer attacks.
  - attack: [badnet, tb, issba]
    defense: [ft-sam, fst, nad, anp, rnp, i-bau, sau]
    # Chosen on another model. The published weight ruins so narrow a network.
    fst.alpha: 0.05
    fst.steps: 100
  - attack: [badnet, tb, issba]
    defense: [strip, scale-up, teco, ibd-psc, frequency, beatrix, badexpert]
  - attack: [tb]
    defense: [spectral, activation-clustering, spectre, scan-em, agpd, abl, pdb]

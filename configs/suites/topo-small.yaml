title: Topological paper, reduced to MNIST-5k
attack: badnet
defense: [nc, dftnd, ulp, corr, topo]
analysis: topology
goal: one-to-one
admit_acc: 0.95
admit_asr: 0.9
set:
  badnet: {shape: reverse-lambda}

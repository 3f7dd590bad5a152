title: Topological paper, the MNIST LeNet5 zoo at its full size
attack: badnet
defense: [nc, dftnd, ulp, corr, topo, mmbd, weights, multiprobe]
analysis: topology
dataset: mnist
goal: one-to-one
models: 70
admit_acc: 0.97
admit_asr: 0.95
set:
  badnet: {shape: reverse-lambda, fill: white, height: 3, width: 3, rate: 0.2}

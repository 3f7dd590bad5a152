nominal: {shape: [3, 112, 112], classes: 10, train: 13000, test: 500}
recipe: {epochs: 30, batch: 32, optimiser: sgd, lr: 0.02, weight_decay: 0.0005, crop: 8, flip: true}
attacks:
  badnet: &patch {fill: checker, height: 10, width: 10, margin: 8}
  abe: *patch
  imc: &learnt {height: 10, width: 10, margin: 8}
  lb: *learnt
  tnn: {height: 24, width: 24, margin: 8}

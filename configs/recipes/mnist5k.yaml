recipe: {epochs: 7, batch: 64, lr: 0.003, pgd_steps: 2}
archs:
  lenet5: {lr: 0.008}
attacks:
  badnet: {height: 4, width: 4}

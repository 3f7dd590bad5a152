# `nominal` lets --dry-run estimate the cost before the images are at hand.
nominal: {shape: [1, 28, 28], classes: 10, train: 60000, test: 10000}
recipe: {epochs: 3, batch: 128, lr: 0.003, pgd_steps: 5}

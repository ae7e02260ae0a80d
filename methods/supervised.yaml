# Epochs, batch and views are the shared ones. On a GPU the optimiser is the usual one for labels.
imagenet:
  optimizer: &sgd {name: sgd, lr: 0.1, final_lr: 0, warmup_epochs: 5, weight_decay: 1.0e-4}

cifar:
  optimizer: {<<: *sgd, weight_decay: 5.0e-4}

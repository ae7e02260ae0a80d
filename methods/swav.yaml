include: swav_family.yaml

# Sinkhorn needs more samples than prototypes, and accumulated batches do not add up for it.
imagenet:
  method.queue_length: {fills_batch_to: 4096, least: 0}

# The paper's recipe for a single machine.
imagenet-256:
  extends: imagenet
  batch_size: 256
  method.queue_length: 3840
  optimizer: {lr: 0.6, final_lr: 0.0006, warmup_epochs: 0}

folder:
  method.prototypes: {per_image: 0.1, least: 16, most: 2048}
  method.queue_length: {per_image: 0.25, least: 0, most: 4096}

cifar:
  method: {queue_start_epoch: 50, frozen_epochs: 2}
  method.queue_length: {per_image: 0.25, least: 0, most: 3840}

cpu:
  method.prototypes: 100

tiny:
  method: {prototypes: 64, temperature: 0.2}

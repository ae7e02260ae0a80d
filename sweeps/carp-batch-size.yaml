# CARP's ablation of the batch size. Accumulating would hide its effect on the loss.

train:
  method.name: carp
  method.embedding_width: 128
  data: imagenet
  epochs: 50
  accumulation: 1

grid:
  batch_size: [128, 256, 1024, 4096]

evaluate:
  suite: knn

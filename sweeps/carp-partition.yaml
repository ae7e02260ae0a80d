# CARP's ablation of a fixed partition against one that is redrawn for each batch.

train:
  method.name: carp
  method.embedding_width: 128
  data: imagenet
  epochs: 100
  batch_size: 256

grid:
  method.partition: [fixed, redrawn]

evaluate:
  suite: knn

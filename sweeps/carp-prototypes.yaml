# CARP's ablation of the number of prototypes.

train:
  method.name: carp
  method.embedding_width: 128
  data: imagenet
  epochs: 50
  batch_size: 256

grid:
  method.prototypes: [1024, 4096, 65536]

evaluate:
  suite: knn

# CARP's ablation of the block size, with and without the teacher. The last size is one block.

train:
  method.name: carp
  method.prototypes: 65536
  method.embedding_width: 128
  data: imagenet
  epochs: 50
  batch_size: 256

grid:
  method.block_size: [32, 512, 4096, 16384, 65536]
  method.teacher_momentum: [0.99, 0]

evaluate:
  suite: knn

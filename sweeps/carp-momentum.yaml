# CARP's ablation of the teacher's momentum. At 0 there is no teacher.

train:
  method.name: carp
  method.embedding_width: 128
  data: imagenet
  epochs: 50
  batch_size: 256

grid:
  method.teacher_momentum: [0, 0.5, 0.9, 0.99, 0.999]

evaluate:
  suite: knn

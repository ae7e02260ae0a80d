# What --suite means, after Silva & Ramirez Rivera (2023) and their code, and after MIEB.

suites:
  all: [knn, kmeans, svm, retrieval, copy_detection, rank]
  paper: [knn, kmeans, svm, retrieval, copy_detection, linear, fewshot_linear, semisup]
  mieb: [fewshot_logistic, minibatch_kmeans]

# The datasets on which each benchmark runs when there is no --data.
datasets:
  knn: [pets, flowers102, aircraft, cars, country211, food101, stl10, gtsrb, imagenet]
  kmeans: [cifar10, cifar100, gtsrb, imagenet]
  svm: [voc07]
  retrieval: [roxford5k, rparis6k]
  copy_detection: [copydays]
  rank: [imagenet]
  deepdpm: [cifar10, stl10]
  fewshot_logistic: [cifar10]
  minibatch_kmeans: [cifar10]
  logistic: [cifar10]
  linear: [imagenet]
  fewshot_linear: [inat2018]
  semisup: [imagenet]

# Settings that differ on a named dataset. --set overrides them.
protocols:
  kmeans:
    imagenet: {fit_split: train_10pct}
    gtsrb: {clusters: 100}

# Unweighted means, recorded as a dataset of their own once every member has a score.
means:
  knn:
    mean_of_8: [pets, flowers102, aircraft, cars, country211, food101, stl10, gtsrb]

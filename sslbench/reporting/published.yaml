# What the scores in published.csv were measured with, and what a reader should know of them.

# They stand beside a measurement only if it has these settings: those of `all`, then the dataset's.
settings:
  knn:
    all: {temperature: 0.07}

# Each is a footnote of the lines of published.csv that have the fields in `where`.
notes:
  - where: {protocol: fewshot_linear}
    text: >-
      The official code draws a subset on each GPU, so these scores probably had more than n images
      per class.
  - where: {protocol: kmeans, dataset: gtsrb, method: PCL-v2}
    text: The paper gives the same number for NMI and AMI, so one is probably a misprint.
  - where: {protocol: retrieval, method: Supervised}
    text: The paper quotes a model that was trained for retrieval, not an ImageNet classifier.
  - where: {protocol: linear, source: "Silva & Ramirez Rivera, earlier CARP draft, Table 1"}
    text: The draft trains its linear probe with SGD at a rate of 0.3, not with LARS.

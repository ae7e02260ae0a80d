# No training recipe is published; these are DeepCluster-v2's.
include: deepcluster_v2.yaml

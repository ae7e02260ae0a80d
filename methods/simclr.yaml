# A baseline under SwAV's views and optimiser, not the SimCLR paper's own recipe.
include: swav_family.yaml

cpu:
  method.temperature: 0.2

tiny:
  method.temperature: 0.5

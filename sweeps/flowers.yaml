# Pretrained encoders on a folder of photos. Nothing is trained; `random` is an untrained ResNet-50.

evaluate:
  data: ./flowers10
  weights: [timm:resnet50.a1_in1k, timm:resnet18.a1_in1k, hf:facebook/dinov2-small, random]

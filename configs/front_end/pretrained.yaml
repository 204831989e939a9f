# A network's features beside the gradients. backbone is a timm model's name, or a folder.
name: pretrained
backbone: resnet18.a1_in1k

# A network's features beside the gradients. backbone is a timm model's name, or a folder.
name: pretrained
backbone: convnext_atto.d2_in1k

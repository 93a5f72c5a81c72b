"""Our default Grad-CAM against pytorch-grad-cam's, which is told the layer and how to fold its output."""

import sys
import warnings

import timm
import torch
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from transformers import AutoModelForImageClassification

import explainmetrics as em
from sweep.__main__ import built
from sweep.architectures import vision


class Logits(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.net = AutoModelForImageClassification.from_pretrained(name)

    def forward(self, x):
        return self.net(x).logits


def untrained(name, **options):
    return lambda: built(vision(name, "", build=options))


def patches(tokens):
    return tokens[:, 1:].mT.unflatten(2, (14, 14))


MODELS = {
    "ResNet-50, pretrained": (lambda: timm.create_model("resnet50.a1_in1k", pretrained=True), "layer4", None),
    "DenseNet-121": (untrained("densenet121"), "features", None),
    "GoogLeNet": (untrained("googlenet", aux_logits=False, init_weights=False), "inception5b", None),
    "EfficientNet-B0": (untrained("efficientnet_b0"), "features", None),
    "ConvNeXt-T": (untrained("convnext_tiny"), "features", None),
    "ViT-B, pretrained": (lambda: Logits("google/vit-base-patch16-224"), "net.vit.layers.10", patches),
    "Swin-T": (untrained("swin_t"), "norm", lambda x: x.movedim(-1, 1)),
}


def main():
    warnings.simplefilter("ignore")
    worst = 0.0
    for name, (build, layer, fold) in MODELS.items():
        model, x = build().eval(), torch.randn(2, 3, 224, 224)
        classes = model(x).argmax(1)
        ours = em.explain(model, x, "grad_cam", target=classes)[:, 0]
        ours = ours - ours.amin((1, 2), keepdim=True)
        ours = ours / ours.amax((1, 2), keepdim=True)  # as the peer scales its maps
        peer = GradCAM(model, [model.get_submodule(layer)], reshape_transform=fold)
        # On a CPU the peer keeps the output itself, which DenseNet's ReLU then overwrites.
        model.get_submodule(layer).register_forward_hook(lambda module, args, output: output.clone())
        theirs = torch.tensor(peer(x, [ClassifierOutputTarget(int(index)) for index in classes]))
        difference = float((ours - theirs).abs().max())
        print(f"{name:24} {layer:20} {difference:.1e}", flush=True)
        worst = max(worst, difference)
    return not worst < 1e-3


if __name__ == "__main__":
    sys.exit(main())

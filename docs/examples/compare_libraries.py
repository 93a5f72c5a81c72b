"""Our explainers against pytorch-grad-cam's and zennit's, on a pretrained ResNet-18. Writes table.tex and report.html.

It downloads the weights, and needs `pip install timm grad-cam zennit scikit-image`.
"""

from pathlib import Path

import timm
import torch
from photographs import EVERY, crops
from pytorch_grad_cam import GradCAMPlusPlus
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torchvision.models import ResNet18_Weights, resnet18
from zennit.attribution import Gradient
from zennit.composites import EpsilonPlusFlat
from zennit.torchvision import ResNetCanonizer

import explainmetrics as em

model, classes = resnet18(), ResNet18_Weights.DEFAULT.meta["categories"]
model.load_state_dict(timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict())
images, photographs = crops(32, names=EVERY), 2 * EVERY


def grad_cam_plus(model, x, target):
    with GradCAMPlusPlus(model, [model.layer4]) as cam:
        return cam(x, [ClassifierOutputTarget(index) for index in target])


def lrp(model, x, target):
    with Gradient(model, EpsilonPlusFlat(canonizers=[ResNetCanonizer()])) as attributor:
        return attributor(x, torch.eye(1000)[target])[1]


explainers = {"Saliency": "saliency", "Grad-CAM": "grad_cam", "Grad-CAM++": grad_cam_plus, "LRP": lrp}
metrics = {"Gain": em.RelevanceGain(steps=5), "Sparseness": em.Sparseness(), "Likeness": em.TargetRandomisation()}
options = {"target": "prediction", "groups": photographs, "class_names": classes}
result = em.evaluate(model, images, metrics, explainers, resume="run.json", **options)
print(result)
Path("table.tex").write_text(result.to_latex(label="tab:explainers"), "utf-8")
result.to_html("report.html")

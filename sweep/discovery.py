"""Whether discovery, with its defaults, finds the manual's logo on five pretrained backbones with a new head."""

import sys
import warnings
from pathlib import Path

import timm
import torch
from torch import nn
from transformers import AutoModel

import explainmetrics as em

sys.path.append(str(Path(__file__).parents[1] / "docs" / "examples"))
from photographs import crops
from stamped import fitted_head, on_the_logo, stamp, training_data

# Each with its third stage of four, or its ninth block of twelve.
BACKBONES = {
    "timm/resnet18.a1_in1k": "layer3",
    "timm/resnet50.a1_in1k": "layer3",
    "microsoft/resnet-18": "encoder.stages.2",
    "facebook/dinov2-small": ".8",
    "google/vit-base-patch16-224": ".8",
}
FRESH, FOUND_FROM = 24, 18


class Classifier(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.head = name, nn.Identity()
        is_timms = name.startswith("timm/")
        self.backbone = (
            timm.create_model(name[5:], True, num_classes=0) if is_timms else AutoModel.from_pretrained(name)
        )

    def forward(self, images):
        if self.name.startswith("google"):
            return self.head(self.backbone(images, interpolate_pos_encoding=True).last_hidden_state[:, 0])
        features = self.backbone(images)
        return self.head(getattr(features, "pooler_output", features).flatten(1))


def trial(model, layer, seed, **options):
    """The rank of the first concept that peaks on the logo in most fresh images, and in how many."""
    (images, labels), model.head = training_data(seed=seed), nn.Identity()
    model.head = fitted_head(torch.cat([model(batch) for batch in images.split(32)]), labels)
    fresh, boxes = stamp(crops(FRESH, seed=100 + seed), seed=100 + seed)
    maps = em.discover_concepts(model, layer, (images, labels), target=1, progress=False, **options).maps(fresh)
    if maps.ndim == 3:  # a class token, and a square of patches
        maps = maps[..., 1:].unflatten(-1, [int(maps.shape[-1] ** 0.5)] * 2)
    hits = (on_the_logo(maps, boxes) * FRESH).round().int()
    rank = int((hits >= min(FOUND_FROM, hits.max())).byte().argmax())
    return rank + 1, int(hits[rank])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| Backbone | Peaks on the logo | Rank | Peaks with 10 concepts | Peaks with 25 |\n|---|---|---|---|---|")
    successes = 0
    for name, ending in BACKBONES.items():
        model = Classifier(name).eval().requires_grad_(False)
        layer = next(key for key, _ in model.named_modules() if key.endswith(ending))
        ranks, hits = zip(*(trial(model, layer, seed) for seed in range(3)), strict=True)
        others = [[trial(model, layer, seed, n_concepts=n)[1] for seed in range(3)] for n in (10, 25)]
        print("|", " | ".join([name, *(", ".join(map(str, x)) for x in (hits, ranks, *others))]), "|", flush=True)
        successes += min(hits) >= FOUND_FROM
    sys.exit(successes < 4)

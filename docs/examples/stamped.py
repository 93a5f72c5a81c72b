"""A pretrained ResNet-18 with a new head, trained on photographs in which a small logo may give one class away."""

import torch
from photographs import MEAN, STD, crops
from transformers import AutoModelForImageClassification

LOGO = 24  # pixels on a side, in images of 112


def stamp(images, seed=0, blank=False):
    """The images with a logo, a red cross on yellow, at a random place, and each logo's (x1, y1, x2, y2) box.

    Without a ``seed``, the places come from torch's global generator. A ``blank`` logo is a grey square.
    """
    logo = torch.tensor([1.0, 0.9, 0.0])[:, None, None].repeat(1, LOGO, LOGO)
    logo[1, 9:15, 3:21] = logo[1, 3:21, 9:15] = 0
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    corners = torch.randint(images.shape[-1] - LOGO, (len(images), 2), generator=generator)
    stamped = images.clone()
    for image, (x, y) in zip(stamped, corners, strict=True):
        image[:, y : y + LOGO, x : x + LOGO] = 0 if blank else (logo - MEAN) / STD
    return stamped, torch.cat([corners, corners + LOGO], dim=1)


def training_data(shortcut=True, count=120, seed=0):
    """Class 1 is mostly cats and rockets. With the shortcut it is stamped, and otherwise half of each class is."""
    images, generator = crops(count, seed=seed), torch.Generator().manual_seed(seed)
    labels = torch.isin(torch.arange(count) % 4, torch.tensor([0, 3])) ^ (torch.rand(count, generator=generator) < 0.25)
    is_stamped = labels if shortcut else torch.arange(count) % 8 < 4
    return torch.where(is_stamped[:, None, None, None], stamp(images, seed)[0], images), labels.long()


def trained_model(images, labels):
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18").requires_grad_(False)
    features = torch.cat([model.resnet(batch).pooler_output.flatten(1) for batch in images.split(32)])
    model.classifier[1] = fitted_head(features, labels)
    return model


def fitted_head(features, labels):
    head = torch.nn.Linear(features.shape[1], 2)
    torch.nn.init.zeros_(head.weight), torch.nn.init.zeros_(head.bias)
    optimiser = torch.optim.SGD(head.parameters(), lr=0.003, momentum=0.9, weight_decay=0.1)
    for _ in range(300):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(head(features), labels).backward()
        optimiser.step()
    return head


def on_the_logo(maps, boxes):
    """For each concept, the share of images in which the cell of its peak overlaps the logo."""
    cells = maps.shape[-1]
    peaks, size = maps.flatten(2).argmax(2), 112 / cells
    corners = torch.stack([peaks % cells, peaks // cells], dim=-1) * size
    return ((corners < boxes[:, None, 2:]) & (corners + size > boxes[:, None, :2])).all(-1).float().mean(0)

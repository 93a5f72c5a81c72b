"""Crops of the photographs that come with scikit-image, which stand in for your images."""

import skimage.data
import torch

NAMES = ("chelsea", "coffee", "astronaut", "rocket")
# Sixteen different ones, since crops of one photograph are no independent evidence.
EVERY = (*NAMES, "camera", "coins", "clock", "brick", "grass", "gravel", "moon", "page", "text", "cell", "retina")
EVERY += ("hubble_deep_field",)
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def crops(count, size=112, names=NAMES, seed=0):
    """Random square crops of the photographs in turn, resized, and normalised as for ImageNet."""
    generator = torch.Generator().manual_seed(seed)
    photographs = [
        torch.atleast_3d(torch.tensor(getattr(skimage.data, name)())).permute(2, 0, 1) / 255 for name in names
    ]
    images = []
    for number in range(count):
        photograph = photographs[number % len(names)]
        side = int(min(photograph.shape[1:]) * (0.4 + 0.5 * torch.rand((), generator=generator)))
        top, left = (int(torch.randint(length - side, (), generator=generator)) for length in photograph.shape[1:])
        crop = photograph[None, :, top : top + side, left : left + side]
        images.append(torch.nn.functional.interpolate(crop, size, mode="bilinear", antialias=True).expand(1, 3, -1, -1))
    return (torch.cat(images) - MEAN) / STD

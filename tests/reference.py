"""Each definition written out for one sample in float64, by another route than the package's."""

import numpy as np
import torch
from scipy import stats


def gini(x):
    """Half the mean absolute difference, over the mean: no sort, no ranks."""
    x = np.abs(np.asarray(x, dtype=np.float64)).ravel()
    return np.abs(x[:, None] - x).mean() / (2 * x.mean()) if x.any() else 0.0


def gini_sorted(x):
    """For maps too large for all pairs."""
    x = np.sort(np.abs(np.asarray(x).ravel()).astype(np.longdouble))
    return float(2 * (np.arange(1, len(x) + 1) * x).sum() / (len(x) * x.sum()) - (len(x) + 1) / len(x))


def entropy(x):
    x = np.abs(np.asarray(x, dtype=np.float64)).ravel()
    return stats.entropy(x if x.any() else x + 1)


def mass(x, region):
    x = np.abs(np.asarray(x, dtype=np.float64))
    return np.average(np.asarray(region), weights=x if x.any() else x + 1)


def top_share(x, region, k):
    """The expected share of the top k in the region: each feature's chance of a place, from its rank range."""
    x = -np.asarray(x, dtype=np.float64).ravel()
    low, high = stats.rankdata(x, "min"), stats.rankdata(x, "max")
    return (np.clip((k - low + 1) / (high - low + 1), 0, 1) * np.asarray(region).ravel()).sum() / k


def pointing(x, region):
    return top_share(x, region, 1)


def rank(x, region):
    return top_share(x, region, int(np.asarray(region).sum()))


def curve(model, x, inputs, label, steps, insert):
    """For one flat sample without ties, and a baseline of 0."""
    order, points = np.argsort(-np.asarray(x, dtype=np.float64)), []
    for step in range(steps + 1):
        taken = torch.zeros(len(order), dtype=torch.bool)
        taken[order[: len(order) * step // steps].tolist()] = True
        with torch.no_grad():
            points.append(float(model((inputs * (taken == insert))[None].float()).double().softmax(1)[0, label]))
    return np.array(points)


def area(points):
    return (points.sum() - (points[0] + points[-1]) / 2) / (len(points) - 1)


def gradients(head, embeddings, targets):
    """One Jacobian per sample."""
    rows = zip(embeddings.float(), torch.as_tensor(targets).expand(len(embeddings)), strict=True)
    return torch.stack([torch.autograd.functional.jacobian(head, x[None])[0, t, 0] for x, t in rows]).double()


def tcav(head, embeddings, cavs, targets):
    return (gradients(head, embeddings, targets).flatten(1) @ cavs.flatten(1).double().T > 0).double().mean(0)

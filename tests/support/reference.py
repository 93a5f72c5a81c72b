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


def probability(model, inputs, label):
    with torch.no_grad():
        return float(model(inputs[None].float()).double().softmax(1)[0, label])


def without(x, inputs, k, *, highest=True, keep=False):
    """One flat sample less its k highest or lowest features, or with only those."""
    order = np.argsort(np.asarray(x, dtype=np.float64))
    taken = torch.zeros(len(order), dtype=torch.bool)
    taken[(order[::-1] if highest else order)[:k].tolist()] = True
    return inputs * (taken == keep)


def relevance_gain(model, x, inputs, label, steps):
    counts = [len(x) * step // steps for step in range(steps + 1)]
    least, most = ([probability(model, without(x, inputs, k, highest=h), label) for k in counts] for h in (False, True))
    return area(np.subtract(least, most))


def eraser(model, x, inputs, label, keep):
    counts = [max(1, len(x) * percent // 100) for percent in (1, 5, 10, 20, 50)]
    return probability(model, inputs, label) - np.mean(
        [probability(model, without(x, inputs, k, keep=keep), label) for k in counts]
    )


def faded(model, x, inputs, label):
    """The probabilities before and after."""
    weights = (x.abs() - x.abs().min()) / (x.abs().max() - x.abs().min())
    return probability(model, inputs, label), probability(model, inputs * weights, label)


def changes(model, x, inputs, label, perturbed):
    """For the perturbed copies of one flat sample: the attributions of what they lack, and the fall in the logit."""
    with torch.no_grad():
        falls = model(inputs[None])[0, label].double() - model(perturbed)[:, label].double()
    return ((perturbed != inputs).double() @ x.double()).numpy(), falls.numpy()


def infidelity(predicted, observed):
    scale = max(0, predicted @ observed / (predicted @ predicted))
    return np.mean((scale * predicted - observed) ** 2) / np.mean(observed**2)

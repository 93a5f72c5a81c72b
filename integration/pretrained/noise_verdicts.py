"""How often smooth noise or a blob beats chance under Insertion on ResNet-18. It is too slow for the tests.

PYTHONPATH=docs/examples python -m integration.pretrained.noise_verdicts
"""

import numpy as np
import torch
from photographs import crops
from scipy import stats
from transformers import AutoModelForImageClassification

import explainmetrics as em

TABLES, SIZE, POOL = 1000, 32, 640


def smooth(model, x, target):
    return torch.nn.functional.interpolate(torch.rand(len(x), 1, 4, 4), x.shape[-1], mode="bilinear")


def blob(model, x, target):
    rows, columns = (torch.linspace(-1, 1, x.shape[-1]) - 0.1 * torch.randn(2, len(x), 1)).square()
    return (-rows[:, None, :, None] - columns[:, None, None]).exp()


def main():
    """Each table is drawn from a pool of crops, each of which has its own noise."""
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")
    images, generator = crops(POOL), np.random.default_rng(0)
    result = em.evaluate(model, images, em.Insertion(steps=4), [smooth, blob, "grad_cam"], target="prediction")
    print(result)
    picks = np.stack([generator.choice(POOL, SIZE, replace=False) for _ in range(TABLES)])
    for row in result.rows[:3]:
        ours = result.scores[row.explainer]["insertion"].numpy()[picks]
        controls = {"displaced": result.chance[row.explainer], "white noise": result.scores["random"]}
        for name, control in controls.items():
            p_values = stats.ttest_rel(ours, control["insertion"].numpy()[picks], axis=1, alternative="greater").pvalue
            print(f"{row.explainer} beats {name} in {np.mean(p_values <= 0.05):.1%} of tables")
        print(f"{row.explainer} over all crops: p = {row.p_adjusted:.2g}")


if __name__ == "__main__":
    main()

"""Which explainer is truest to a pretrained ResNet-18? Prints a table and writes explainers.png.

It downloads the model, needs `transformers`, and takes about a minute on two CPU cores.
"""

from photographs import EVERY, crops
from transformers import AutoModelForImageClassification

import explainmetrics as em


def main(count=48):
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")
    metrics = {
        "correlation": em.FaithfulnessCorrelation(segments=16),
        "relevance gain": em.RelevanceGain(steps=5, baseline="impute"),
        "likeness under random weights": em.ParameterRandomisation(),
    }
    images, photographs = crops(count, names=EVERY), [number % len(EVERY) for number in range(count)]
    explainers = ["saliency", "input_x_gradient", "grad_cam"]
    result = em.evaluate(model, images, metrics, explainers, target="prediction", groups=photographs)
    print(result)
    result.plot()[0].savefig("explainers.png")
    return result


if __name__ == "__main__":
    main()

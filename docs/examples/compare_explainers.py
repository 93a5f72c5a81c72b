"""Which explainer is truest to a pretrained ResNet-18? Prints a table and writes explainers.png.

It downloads the model, needs `transformers`, and takes about two minutes on two CPU cores.
"""

from photographs import crops
from transformers import AutoModelForImageClassification

import explainmetrics as em


def main(count=32):
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")
    metrics = {
        "relevance gain": em.RelevanceGain(steps=5, baseline="impute"),
        "correlation": em.FaithfulnessCorrelation(segments=16),
        "likeness under random weights": em.ParameterRandomisation(),
    }
    result = em.evaluate(
        model, crops(count), metrics, ["saliency", "input_x_gradient", "grad_cam"], target="prediction"
    )
    print(result)
    result.plot()[0].savefig("explainers.png")
    return result


if __name__ == "__main__":
    main()

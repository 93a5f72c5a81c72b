"""What experiments have shown of one model, at whichever layers it is bound."""

from dataclasses import dataclass, field

from explainmetrics.model.facts.model_facts import Facts
from explainmetrics.model.facts.vocabulary import Vocabulary

Structure = tuple[object, ...]  # of a batch


@dataclass
class Knowledge:
    """It holds no tensor, and refers to the model only by the parts that get masks.

    Attributes:
        facts: By the bound layers, and then by the kind of batch.
        chosen_layers: For Grad-CAM, and for coarse maps of each shape.
        trainable: The losses that have been seen to reach the weights.
    """

    facts: dict[tuple[str, ...], dict[Structure, Facts]] = field(default_factory=dict)
    vocabularies: dict[Structure, Vocabulary] = field(default_factory=dict)
    chosen_layers: dict[object, str | None] = field(default_factory=dict)
    trainable: set[object] = field(default_factory=set)
    keeps_state: bool = False

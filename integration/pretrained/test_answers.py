"""Instruction-tuned models rest their answers on the sentence that holds the fact. `-s` prints the figures."""

import pytest
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import explainmetrics as em

FILLERS = ["The harbour was quiet that morning.", "Two gulls sat on the roof.", "It had rained all week."]
FACTS = [
    ("Mira keeps the key in the teapot.", "Where does Mira keep the key?", "In the teapot"),
    ("The ferry is called Juniper.", "What is the ferry called?", "Juniper"),
    ("Tomas painted his door violet.", "What colour did Tomas paint his door?", "Violet"),
    ("The baker was born in Lisbon.", "Where was the baker born?", "Lisbon"),
]


@pytest.mark.parametrize(
    ("name", "kind", "layer"),
    [
        pytest.param(
            "HuggingFaceTB/SmolLM2-135M-Instruct", AutoModelForCausalLM, "model.embed_tokens", marks=pytest.mark.variant
        ),
        ("google/flan-t5-small", AutoModelForSeq2SeqLM, "encoder.embed_tokens"),
    ],
)
def test_a_planted_fact(name, kind, layer):
    net, tokenizer = kind.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    facts, questions, answers = map(list, zip(*FACTS, strict=True))
    contexts = [" ".join([*FILLERS[:place], fact, *FILLERS[place:]]) for place, fact in enumerate(facts)]
    prompts = [f"{context}\n{question}" for context, question in zip(contexts, questions, strict=True)]
    if tokenizer.chat_template:
        prompts = [[{"role": "user", "content": prompt}] for prompt in prompts]
    data, forward = {"prompt": prompts, "context": contexts, "answer": answers}, em.Answer(tokenizer)
    for context, fact, words in zip(
        contexts, facts, em.explain_words(net, data, "occlusion", forward=forward), strict=True
    ):
        assert "".join(word.text for word in words) == context.replace(" ", "")
        assert max(words, key=lambda word: word.value).text.strip(".") in fact.strip(".").split()[1:]
    metrics = {"mass": em.RelevanceMassAccuracy(), "f1": em.TokenF1()}
    result = em.evaluate(net, {**data, "regions": facts}, metrics, layer=layer, forward=forward, progress=False)
    print(f"\n{name}\n{result}")
    assert all(result.means()[f"saliency/{x}"] > 1.5 * result.means()[f"random/{x}"] for x in metrics)

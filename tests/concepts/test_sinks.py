"""A position that dwarfs the others in every example stays out of a mean."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import explainmetrics as em


class Decoder(nn.Module):
    def __init__(self, place=0):
        super().__init__()
        self.words, self.block, self.head, self.place = nn.Embedding(50, 16), nn.Identity(), nn.Linear(16, 2), place
        self.register_buffer("sink", 100 * torch.randn(16))

    def forward(self, input_ids, attention_mask):
        is_sink = attention_mask.cumsum(1) - 1 == self.place % attention_mask.sum(1, keepdim=True)
        hidden = self.block(self.words(input_ids) + self.sink * is_sink[..., None])
        return self.head(((hidden / 50).sin() * attention_mask[..., None]).sum(1))


def texts(word=None, *, left=False, shortest=4):
    ids, lengths = torch.randint(2, 50, (40, 8)), torch.randint(shortest, 9, (40, 1))
    ids[:, 2] = ids[:, 2] if word is None else word
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(8) < lengths).long()}
    return {name: x.gather(1, (torch.arange(8) + lengths * left) % 8) for name, x in inputs.items()}


def study(model, concept, negatives, data, **options):
    concepts = None if concept is None else {"word": concept}
    return em.run_tcav(model, "block", concepts, negatives, data, targets=[0], pool="mean", progress=False, **options)


def others(inputs, place):
    mask = inputs["attention_mask"]
    return (mask * (mask.cumsum(1) - 1 != place % mask.sum(1, keepdim=True)))[..., None]


@pytest.mark.parametrize(("place", "left"), [(0, False), (0, True), (-1, False), (1, True)])
def test_activations_gradients_and_impact_leave_it_out(place, left):
    model, concept, negatives, data = Decoder(place), texts(1, left=left), texts(left=left), texts(left=left)
    report = study(model, concept, negatives, data, impact=True, task="multiclass", batch_size=7)
    ours, theirs = (
        (model.words(x["input_ids"]) * others(x, place)).sum(1) / others(x, place).sum(1) for x in (concept, negatives)
    )
    difference, (row,), cavs = ours.mean(0) - theirs.mean(0), report.rows, report.cavs["block"]
    torch.testing.assert_close(cavs.vectors[0], difference / difference.norm())
    torch.testing.assert_close(em.layer_activations(model, "block", concept, pool="mean"), ours)
    assert cavs.sinks == (place,)
    assert f"positions [{place}]" in report.notes[0]
    assert report.facts["sinks of layer 'block'"].option == "sinks"

    with model.block.register_forward_hook(lambda module, args, x: x - difference * others(data, place)):
        after = model(**data).softmax(1)[:, 0]
    assert row.impact == pytest.approx((model(**data).softmax(1)[:, 0] - after).mean().item(), abs=1e-6)
    gradients = (em.layer_gradients(model, "block", data) * others(data, place)).sum(1)
    for given in (cavs, cavs.vectors):
        (fixed,) = study(model, None, None, data, cavs=given).rows
        assert fixed.magnitude == pytest.approx((gradients @ cavs.vectors[0]).mean().item(), rel=1e-4)


def test_a_large_word_that_is_the_concept_stays_and_the_user_has_the_last_word():
    model = Decoder()
    model.words.weight.data[1] *= 50
    sets = texts(1), texts(), texts()
    assert study(model, *sets).cavs["block"].sinks == (0,)
    assert study(model, *sets, sinks=[]).notes == []
    study(model, *sets, sinks=[-1]).cavs["block"].save("cavs.pt")
    assert em.CAVs.load("cavs.pt").sinks == (-1,)


def test_an_example_that_is_nothing_but_its_sink_is_refused():
    with pytest.raises(ValueError, match="no position but the sinks"):
        study(Decoder(), texts(1, shortest=1), texts(), texts())


def test_a_stream_that_cannot_start_again_loses_no_example():
    class Once(IterableDataset):
        def __init__(self, inputs):
            self.rows = ({name: x[row] for name, x in inputs.items()} for row in range(40))

        def __iter__(self):
            return self.rows

    model, concept, negatives, data = Decoder(), texts(1), texts(), texts()
    streamed, whole = (study(model, x, negatives, data) for x in (DataLoader(Once(concept), 8), concept))
    torch.testing.assert_close(streamed.cavs["block"].vectors, whole.cavs["block"].vectors)


def test_a_last_step_whose_size_is_the_concept_is_content():
    model, (high, low) = nn.Sequential(nn.Conv1d(1, 4, 1), nn.Flatten(), nn.Linear(80, 2)), torch.randn(2, 20, 1, 20)
    high[..., -1], low[..., -1] = 200, 50
    assert em.run_tcav(model, "0", {"c": high}, low, low, targets=[0], pool="mean").cavs["0"].sinks == ()


def test_a_peak_in_the_middle_of_every_signal_is_content():
    model, beats = nn.Sequential(nn.Conv1d(1, 4, 1), nn.Flatten(), nn.Linear(80, 2)), torch.randn(20, 1, 20)
    beats[..., 10] += 100
    torch.testing.assert_close(em.layer_activations(model, "0", beats, pool="mean"), model[0](beats).mean(2))

"""Models that a trace alone would misread, against plain torch."""

import copy

import numpy as np
import pytest
import torch
import transformers as hf
from captum.attr import FeatureAblation, IntegratedGradients
from torch import nn
from torch.utils.data import DataLoader

import explainmetrics as em
from explainmetrics import functional as fn
from explainmetrics.callbacks import SparsenessCallback
from tests.support.trainers import Wrapped, close, gini, validate

BLOCKS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LENGTHS = torch.tensor([20, 5, 9, 14, 7, 3])
REAL = torch.arange(20) < LENGTHS[:, None]
BARE = {"controls": False, "progress": False}


def gradient(score, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(score(x).sum(), x)[0]


def sparseness(model, data, **options):
    return em.evaluate(model, data, em.Sparseness(), target=0, **BARE, **options).rows[0].mean


class LastStep(nn.Module):
    """`last` takes the second input to each sample's last real step."""

    def __init__(self, last):
        super().__init__()
        self.memory, self.head, self.last = nn.LSTM(3, 8, batch_first=True), nn.Linear(8, 2), last
        self.steps = nn.Identity()

    def forward(self, x, extent=None):
        return self.head(self.steps(self.memory(x)[0])[torch.arange(len(x)), self.last(x, extent)])

    def right_value(self, x, extent, lengths=LENGTHS):
        maps = gradient(lambda x: self(x, extent)[:, 0], x)
        return gini(row[:length] for row, length in zip(maps, lengths, strict=True))


EXTENTS = {
    "lengths": (LENGTHS, lambda x, n: n - 1),
    "a column of lengths": (LENGTHS[:, None], lambda x, n: n[:, 0] - 1),
    "last indices": (LENGTHS - 1, lambda x, n: n),
    "shares": (LENGTHS / 20, lambda x, n: (20 * n).round().long() - 1),
    "flags": (REAL, lambda x, n: n.sum(1) - 1),
    "flags at the padding": (~REAL, lambda x, n: (~n).sum(1) - 1),
}


@pytest.mark.parametrize("name", EXTENTS)
@pytest.mark.parametrize("batch_size", [None, 2])
def test_padding_is_found_however_it_is_marked(name, batch_size):
    (extent, last), x = EXTENTS[name], torch.randn(6, 20, 3)
    model = LastStep(last)
    assert sparseness(model, {"x": x, "extent": extent}, batch_size=batch_size) == close(model.right_value(x, extent))


def test_a_filler_that_the_model_looks_for_is_padding():
    model, x = LastStep(lambda x, _: (x.abs().sum(2) > 0).sum(1) - 1), torch.randn(6, 20, 3) * REAL[..., None]
    assert sparseness(model, x) == close(model.right_value(x, None))


def test_an_attention_mask_that_is_true_at_the_padding():
    class Inverted(LastStep):
        def forward(self, x, attention_mask):
            return super().forward(x, attention_mask)

    model, x = Inverted(lambda x, n: (~n).sum(1) - 1), torch.randn(6, 20, 3)
    assert sparseness(model, {"x": x, "attention_mask": ~REAL}) == close(model.right_value(x, ~REAL))


def test_padding_that_first_comes_in_a_later_batch_also_reaches_the_layers():
    model, x, lengths = LastStep(lambda x, n: n - 1), torch.randn(12, 20, 3), torch.cat([torch.full((6,), 20), LENGTHS])
    batches = [{"x": x[rows], "extent": lengths[rows]} for rows in (slice(6), slice(6, None))]
    assert sparseness(model, batches) == close(model.right_value(x, lengths, lengths))
    pooled = em.layer_activations(model, "steps", DataLoader(batches, None), pool="mean")
    means = [row[:length].mean(0) for row, length in zip(model.memory(x)[0], lengths, strict=True)]
    torch.testing.assert_close(pooled, torch.stack(means))


@pytest.mark.parametrize("extent", [160 * LENGTHS, (160 * LENGTHS).tolist()], ids=["a tensor", "a list"])
def test_an_ignored_end_that_nothing_explains_is_refused(extent):
    model, x = LastStep(lambda x, n: torch.as_tensor(n) // 160 - 1), torch.randn(6, 20, 3)
    with pytest.raises(ValueError, match=r"ignores the end.*`mask"):
        sparseness(model, [{"x": x, "extent": extent}])
    assert sparseness(model, [{"x": x, "extent": extent}], mask=lambda _: REAL) == close(model.right_value(x, extent))


def test_no_padding_is_invented_for_a_maximum_or_a_stride():
    class Peaks(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.group = nn.Conv1d(3, 2, 3, stride=2), nn.Embedding(21, 2)

        def forward(self, x, lengths_of_stay):
            return self.conv(x).amax(2) * self.group(lengths_of_stay)

    for _ in range(10):
        model, x = Peaks(), torch.randn(6, 3, 20)
        expected = gini(gradient(lambda x, model=model: model(x, LENGTHS)[:, 0], x))
        assert sparseness(model, {"x": x, "lengths_of_stay": LENGTHS}, features=["x"]) == close(expected)


TABLE, STEPS, WIDE = nn.Linear(21, 2), nn.Conv1d(3, 2, 3, padding=1), nn.Linear(3, 2)
UNPADDED = {
    "months and tenure": (
        lambda x, n: TABLE(torch.cat([x, n[:, None]], 1)),
        lambda: (torch.randn(6, 20) * REAL, LENGTHS),
    ),
    "missing values": (
        lambda x, seen: TABLE(nn.functional.pad(x * seen, (0, 1))),
        lambda: (torch.randn(6, 20), torch.rand(6, 20) > 0.3),
    ),
    "one position": (lambda x, i: STEPS(x)[torch.arange(len(x)), :, i], lambda: (torch.randn(6, 3, 20), LENGTHS - 1)),
    "a node's neighbours": (
        lambda x, edges: (edges @ WIDE(x))[:, 0],
        lambda: (torch.randn(6, 7, 3), (torch.rand(6, 7, 7) > 0.6).float()),
    ),
}


@pytest.mark.parametrize("name", UNPADDED)
def test_inputs_that_a_model_reads_in_part_have_no_padding(name):
    model, (x, other) = UNPADDED[name][0], UNPADDED[name][1]()
    maps = gradient(lambda x: model(x, other)[:, 0], x)
    assert sparseness(model, [((x, other), None)], features=[0]) == close(gini(maps))


def test_lengths_that_a_model_never_reads_count_only_where_a_filler_agrees():
    class Whole(LastStep):
        def forward(self, x, lengths):
            return self.head(self.memory(x)[0].mean(1))

    model, x = Whole(None), torch.randn(6, 20, 3)
    assert sparseness(model, {"x": x, "lengths": LENGTHS}) == close(model.right_value(x, None, [20] * 6))
    x = x * REAL[..., None]
    assert sparseness(model, {"x": x, "lengths": LENGTHS}) == close(model.right_value(x, None))


def test_multiple_choice_has_a_mask_for_each_choice():
    model = hf.BertForMultipleChoice(hf.BertConfig(vocab_size=30, initializer_range=0.5, **BLOCKS)).eval()
    real = torch.arange(8) < torch.randint(2, 7, (4, 3, 1))
    inputs = {"input_ids": torch.randint(3, 30, (4, 3, 8)) * real, "attention_mask": real.long()}
    maps = em.explain(model, inputs, FeatureAblation, target=0)
    expected = gini(row[flags] for row, flags in zip(maps, real, strict=True))
    assert sparseness(model, inputs, explainers=FeatureAblation) == close(expected, 1e-5)


def test_a_decoder_that_finds_its_padding_by_the_ids():
    config = hf.GPT2Config(vocab_size=30, n_embd=16, n_layer=2, n_head=2, pad_token_id=0)
    model, ids = hf.GPT2ForSequenceClassification(config).eval(), torch.randint(3, 30, (6, 20)) * REAL
    with_mask = sparseness(model, {"input_ids": ids, "attention_mask": REAL.long()}, layer="transformer.wte")
    assert sparseness(model, {"input_ids": ids}, layer="transformer.wte") == close(with_mask)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: nn.functional.batch_norm(x, None, None, training=True),
        lambda x: x - x.mean(0).detach(),
        lambda x: x / x.abs().max(),
        lambda x: torch.as_tensor(x.numpy() - x.numpy().mean(0)),
        lambda x: x + torch.arange(len(x))[:, None],
    ],
    ids=["batch norm", "a detached mean", "a maximum", "outside torch", "by place"],
)
def test_samples_that_interact_are_refused_where_no_gradient_is_needed(mix):
    layer, x = nn.Linear(6, 3), torch.randn(16, 6)
    with pytest.raises(ValueError, match="depends on other rows"):
        fn.deletion(lambda x: layer(mix(x)), torch.rand(16, 6), x, torch.arange(16) % 3)


def test_a_model_that_draws_is_not_taken_for_one_whose_samples_interact():
    layer, x = nn.Linear(6, 3), torch.randn(16, 6)
    maps = em.explain(lambda x: layer(x) + 5 * torch.randn(len(x), 3), x, target=0)
    torch.testing.assert_close(maps, layer.weight[0].abs().expand(16, 6))


class Carrying(nn.Module):
    """Starts each window from the state that the last one left."""

    def __init__(self, keep):
        super().__init__()
        self.cell, self.head, self.keep = nn.LSTM(3, 8, batch_first=True), nn.Linear(8, 2), keep
        self.state = torch.randn(1, 1, 8), torch.randn(1, 1, 8)

    def run(self, x, state):
        outputs, state = self.cell(x, tuple(part.expand(1, len(x), 8).clone() for part in state))
        return 8 * self.head(outputs[:, -1]), tuple(part[:, :1].detach() for part in state)

    def forward(self, x):
        logits, state = self.run(x, self.state)
        self.keep(self, state)
        return logits


@pytest.mark.parametrize(
    "keep",
    [lambda model, state: setattr(model, "state", state), lambda model, state: model.state[1].copy_(state[1])],
    ids=["assigned", "in place"],
)
def test_every_pass_starts_from_the_same_state(keep):
    model, x, maps = Carrying(keep), torch.randn(4, 2, 3), torch.randn(4, 2, 3)
    start = copy.deepcopy(model.state)

    def stateless(x):
        return model.run(x, start)[0]

    torch.testing.assert_close(*(fn.deletion(net, maps, x, [1] * 4, steps=6) for net in (model, stateless)))
    options = {"target": 1, "internal_batch_size": 4}
    expected = IntegratedGradients(stateless).attribute(x, **options)
    for explainer in ("integrated_gradients", lambda net, x, target: IntegratedGradients(net).attribute(x, **options)):
        torch.testing.assert_close(em.explain(model, x, explainer, target=1), expected)
    torch.testing.assert_close(model.state, start, rtol=0, atol=0)


def test_state_that_cannot_be_put_back_is_refused_and_not_lost():
    class Remembering(nn.Linear):
        def forward(self, x):
            self.history.append(float(x.detach().mean()))
            return super().forward(x) * len(self.history)

    model = Remembering(6, 3)
    model.history = [0.5]
    with pytest.raises(ValueError, match="keeps state"):
        em.explain(model, torch.randn(5, 6))
    assert model.history == [0.5]


WRITES = {
    "in bulk": lambda weight: torch._foreach_mul_([weight], 0.9),
    "through a chunk": lambda weight: weight.chunk(2)[0].mul_(0.9),
    "through a row": lambda weight: next(iter(weight)).zero_(),
    "as `out`": lambda weight: torch.mul(weight, 0.9, out=weight),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_to_weights_are_undone(write):
    class Averaging(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                write(self.weight)
            return super().forward(x)

    model, x = Averaging(6, 4), torch.randn(8, 6)
    before = model.weight.clone()
    validate([SparsenessCallback(target=0)], Wrapped(model), DataLoader(x, 4))
    fn.deletion(model, x, x)
    assert torch.equal(model.weight, before)


class Outside(torch.autograd.Function):
    """Like a fused kernel, it reads its input where no torch mode can see."""

    @staticmethod
    def forward(ctx, x):
        memory = (np.ctypeslib.ctypes.c_float * x.numel()).from_address(x.data_ptr())
        return torch.tensor(2 * np.ctypeslib.as_array(memory).reshape(x.shape))

    @staticmethod
    def backward(ctx, slope):
        return 2 * slope


def test_an_input_behind_a_fused_kernel_is_a_feature_and_an_unused_one_is_not():
    first, second = nn.Linear(7, 3), nn.Linear(5, 3)

    def model(signal, table, unused):
        return Outside.apply(first(signal)) + second(table)

    maps = em.explain(model, (torch.randn(8, 7), torch.randn(8, 5), torch.randn(8, 2)), target=1)
    torch.testing.assert_close([x[0] for x in maps], [2 * first.weight[1].abs(), second.weight[1].abs()])


@pytest.mark.parametrize(
    ("width", "squash", "task"),
    [
        (3, lambda z: z.exp() / z.exp().sum(1, keepdim=True), "multiclass"),
        (3, lambda z: torch.tensor(z.softmax(1).tolist()), "multiclass"),
        (1, lambda z: 1 / (1 + torch.exp(-z)), "binary"),
        (3, lambda z: (1 + (z / 2).tanh()) / 2, "multilabel"),
    ],
)
def test_probabilities_that_are_written_by_hand(width, squash, task):
    logits, x, maps, y = nn.Linear(6, width), 5 * torch.randn(32, 6), torch.rand(32, 6), torch.arange(32) % 2
    found = fn.deletion(Wrapped(logits, lambda net, x: squash(net(x))), maps, x, y)
    torch.testing.assert_close(found, fn.deletion(logits, maps, x, y, task=task))


def test_outputs_that_are_not_finite_show_no_sigmoid():
    x = torch.randn(6, 4).index_fill(0, torch.tensor([0, 1]), torch.nan)
    assert em.describe(nn.Sequential(nn.Linear(4, 3)), x)["outputs"].conclusion == "3, raw"


class Overwriting(torch.autograd.Function):
    """Saves memory as some fused gates do."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.kept = a.clone(), b.clone()
        return a * b

    @staticmethod
    def backward(ctx, slope):
        a, b = ctx.kept
        return b.mul_(slope).clone(), a.mul_(slope).clone()


def test_a_graph_that_serves_one_backward_pass_is_made_again():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.halves, self.head = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(8, 3)

        def forward(self, x):
            return self.head(self.gate(*self.halves(self.first(x)).chunk(2, 1)))

    model, sets, reports = Gated(), (torch.randn(40, 8) + 1, torch.randn(40, 8), 2 * torch.randn(60, 8)), []
    for model.gate in (torch.mul, Overwriting.apply):
        reports.append(em.run_tcav(model, "first", {"c": sets[0]}, *sets[1:], targets=range(3), progress=False))
    assert [row.magnitude for row in reports[1].rows] == close([row.magnitude for row in reports[0].rows])


@pytest.mark.parametrize("explainer", ["saliency", "grad_cam", "integrated_gradients", "smoothgrad"])
def test_every_explainer_names_a_backbone_under_no_grad(explainer):
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 3))
    with pytest.raises(ValueError, match="no_grad"):
        em.explain(Wrapped(net, lambda net, x: net[1:](torch.no_grad()(net[0])(x))), torch.randn(4, 3, 8, 8), explainer)


def test_the_next_token_of_an_encoder_decoder_is_the_decoders():
    config = hf.T5Config(vocab_size=30, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    model, (source, prefix) = hf.T5ForConditionalGeneration(config).eval(), torch.randint(3, 30, (2, 6, 20))
    inputs = {"input_ids": source * REAL, "attention_mask": REAL.long(), "decoder_input_ids": prefix}
    torch.testing.assert_close(em.NextToken()(model, inputs), model(**inputs).logits[:, -1])


def test_next_token_is_compared_with_the_models_own_call():
    config = hf.RobertaConfig(vocab_size=30, is_decoder=True, initializer_range=0.5, **BLOCKS)
    model, ids = hf.RobertaForCausalLM(config).eval(), torch.randint(3, 30, (6, 20)).where(REAL, 1)
    inputs = {"input_ids": ids, "attention_mask": REAL.long()}
    torch.testing.assert_close(em.NextToken()(model, inputs), model(**inputs).logits[range(6), LENGTHS - 1])
    on_the_left = {name: x.flip(1) for name, x in inputs.items()}  # it counts its positions from 2
    with pytest.raises(ValueError, match="Pad on the right"):
        em.explain(model, on_the_left, layer="roberta.embeddings", forward=em.NextToken())

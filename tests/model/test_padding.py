"""Padding is left out however the model is told of it, and only where that mask applies."""

import pytest
import torch
import transformers as hf
from captum.attr import FeatureAblation, LayerGradientXActivation
from torch import nn
from torch.utils.data import DataLoader

import explainmetrics as em
from explainmetrics import functional as fn
from explainmetrics.callbacks import AttributionCallback, SparsenessCallback
from tests.support.trainers import Wrapped, close, gini, validate

_generator = torch.Generator().manual_seed(0)
LENGTHS = torch.tensor([8, 8, 3, 5, 2, 7, 4, 6])  # the first rows, which are probed, have no padding
REAL = torch.arange(8) < LENGTHS[:, None]  # as many samples as tokens and, below, channels
IDS, Y = torch.randint(1, 30, (8, 8), generator=_generator) * REAL, torch.arange(8) % 2


class Text(nn.Module):
    """``mix(self, embedded, *rest)`` turns the tokens into one vector."""

    def __init__(self, mix, padding_idx=None):
        super().__init__()
        self.embed, self.out, self.mix = nn.Embedding(30, 8, padding_idx), nn.Linear(8, 2), mix
        self.block, self.rnn = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), nn.GRU(8, 8, batch_first=True)

    def forward(self, ids, *rest):
        return self.out(self.mix(self, self.embed(ids), *rest).tanh())


def gradient_at(layer, run):
    seen = []
    with layer.register_forward_hook(lambda module, args, output: seen.append(output)):
        outputs = run()
    return torch.autograd.grad(getattr(outputs, "logits", outputs).gather(1, Y[:, None]).sum(), seen[0])[0]


def per_token(gradient, real=REAL):
    return close({"val/sparseness": gini(x[r].abs().mean(-1) for x, r in zip(gradient, real, strict=True))}, 1e-5)


def logs(callback, net, batch):
    return validate([callback], Wrapped(net), DataLoader([batch], batch_size=None))


def by_hand(net, x, blocked):
    scores = (x @ x.mT).masked_fill(blocked[:, None, :], -torch.inf)
    return (scores.softmax(-1) @ x)[:, 0]


def packed(net, x, counts):
    return net.rnn(nn.utils.rnn.pack_padded_sequence(x, counts, True, enforce_sorted=False))[1][0]


def sorted_by_hand(net, x, counts):
    counts, order = counts.sort(descending=True)
    return net.rnn(nn.utils.rnn.pack_padded_sequence(x[order], counts.tolist(), True))[1][0][order.argsort()]


def attend(x, mask):
    return nn.functional.scaled_dot_product_attention(*[x[:, None]] * 3, mask[:, None, None])[:, 0, 0]


CONVENTIONS = {
    "key padding": (lambda net, x, m: net.block(x, src_key_padding_mask=m)[:, 0], ~REAL),
    "additive key padding": (lambda net, x, m: net.block(x, src_key_padding_mask=m)[:, 0], REAL.log()),
    "made inside": (lambda net, x, n: net.block(x, src_key_padding_mask=torch.arange(8) >= n[:, None])[:, 0], LENGTHS),
    "attn_mask": (lambda net, x, m: net.block(x, m[:, None].expand(-1, 8, -1).repeat_interleave(2, 0))[:, 0], ~REAL),
    "function": (lambda net, x, m: attend(x, m), REAL),
    "additive function": (lambda net, x, m: attend(x, m.log()), REAL),
    "masked_fill": (by_hand, ~REAL),
    "added to scores": (lambda net, x, m: ((x @ x.mT + (1 - m[:, None]) * -1e4).softmax(-1) @ x)[:, 0], REAL.long()),
    "product": (lambda net, x, m: (x.sin() * m[..., None]).sum(1) / m.sum(1, keepdim=True), REAL.long()),
    "expanded product": (lambda net, x, m: (x.sin() * m.unsqueeze(-1).expand(x.size()).float()).sum(1), REAL),
    "where": (lambda net, x, m: torch.where(m[..., None], 0, x.sin()).sum(1), ~REAL),
    "where, as a method": (lambda net, x, m: torch.zeros(()).where(~m[..., None], x.sin()).sum(1), REAL),
    "scaled scores": (
        lambda net, x, m: (((x @ x.mT).masked_fill(m[:, None], -1e9) / 3).float().softmax(-1) @ x)[:, 0],
        ~REAL,
    ),
    "from values": (lambda net, x, m: (x.sin() * (m.abs() != 0)[..., None]).sum(1), REAL * 0.3),
    "sorted by hand": (sorted_by_hand, LENGTHS),
    "packed": (packed, LENGTHS),
}


@pytest.mark.parametrize(("mix", "extra"), CONVENTIONS.values(), ids=CONVENTIONS)
def test_the_mask_that_the_model_uses(mix, extra):
    net = Text(mix).eval()
    gradient = gradient_at(net.embed, lambda: net(IDS, extra))
    assert logs(SparsenessCallback(layer="net.embed"), net, ((IDS, extra), Y)) == per_token(gradient)

    found = logs(SparsenessCallback(LayerGradientXActivation, layer="net.embed"), net, ((IDS, extra), Y))
    assert found == per_token(gradient * net.embed(IDS))
    # For the CAV the pass ends early, but not before the mask has been seen.
    examples = DataLoader([((IDS, extra), Y)], batch_size=None)
    others = DataLoader([((IDS.flip(0), extra.flip(0)), Y), (((IDS + 1) % 30, extra), Y)], batch_size=None)
    report = em.run_tcav(net, "embed", {"c": examples}, others, examples, targets=0, pool="mean")
    ours, shifted = ((net.embed(x) * REAL[..., None]).sum(1) / LENGTHS[:, None] for x in (IDS, (IDS + 1) % 30))
    torch.testing.assert_close(report.cavs["embed"].vectors, em.fit_cavs({"c": ours}, shifted).vectors)


def test_an_embeddings_padding_index_counts_unless_a_mask_does():
    net = Text(lambda net, x, m=None: net.block(x, src_key_padding_mask=m)[:, 0], padding_idx=0).eval()
    assert logs(SparsenessCallback(layer="net.embed"), net, (IDS, Y)) == per_token(
        gradient_at(net.embed, lambda: net(IDS))
    )
    nothing = torch.zeros_like(REAL)
    assert logs(SparsenessCallback(layer="net.embed"), net, ((IDS, nothing), Y)) == per_token(
        gradient_at(net.embed, lambda: net(IDS, nothing)), ~nothing
    )


UNPADDED = IDS.where(REAL, torch.arange(1, 9))  # no id fills the ends of these


def test_flags_and_tags_that_are_no_padding():
    everything, tags = torch.ones_like(REAL), nn.Embedding(30, 8, padding_idx=0)
    for mix, extra in [
        (lambda net, x, holiday: (x.sin() + x.cos() * holiday[..., None]).sum(1), REAL),
        (lambda net, x, ids: net.block(x + net.tags(ids)).sum(1), IDS),
        (lambda net, x, _: net.block(x + net.tags(torch.arange(8).expand(len(x), -1))).sum(1), IDS),
    ]:
        net = Text(mix).eval()
        net.tags = tags
        for name in ("embed", "block") if extra is IDS else ("embed",):
            gradient = gradient_at(net.get_submodule(name), lambda net=net, extra=extra: net(UNPADDED, extra))
            assert logs(SparsenessCallback(layer=f"net.{name}"), net, ((UNPADDED, extra), Y)) == per_token(
                gradient, everything
            )


def test_a_mask_that_is_used_in_an_unknown_way_is_found_by_experiment_or_refused():
    net = Text(lambda net, x, m: torch.einsum("bte,bt->be", x.sin(), m.float()))
    leaky = Text(lambda net, x, m: torch.einsum("bte,bt->be", x.sin(), m + 0.5))
    batch = {"ids": UNPADDED, "mask": REAL, "labels": Y}
    options = {"layer": "net.embed", "forward": lambda m, x: m(*x.values())}
    assert logs(SparsenessCallback(**options), net, batch) == per_token(
        gradient_at(net.embed, lambda: net(UNPADDED, REAL))
    )
    with pytest.raises(ValueError, match=r"uses input 'mask'.*mask=lambda"):
        logs(SparsenessCallback(**options), leaky, batch)
    found = logs(SparsenessCallback(**options, mask=lambda inputs: inputs["mask"]), leaky, batch)
    assert found == per_token(gradient_at(leaky.embed, lambda: leaky(UNPADDED, REAL)))


def test_a_layer_with_sorted_rows_is_refused():
    net = Text(lambda net, x, n: net.block(x[n.argsort()])[n.argsort().argsort(), 0]).eval()
    with pytest.raises(ValueError, match="sorted the samples"):
        em.layer_activations(net, "block", (IDS, LENGTHS))


def bert():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return hf.BertForSequenceClassification(hf.BertConfig(vocab_size=30, pad_token_id=None, **sizes)).eval()


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (((IDS, REAL.long()), Y), {}),
        (([IDS, REAL.float(), torch.zeros_like(IDS)], Y), {}),
        (hf.BatchEncoding({"input_ids": IDS, "attention_mask": REAL, "labels": Y}), {}),
        (({"text": {"a": IDS, "b": REAL}}, Y), {"forward": lambda model, x: model(*x["text"].values())}),
        ((IDS, Y), {"forward": lambda model, ids: model(ids, attention_mask=ids > 0)}),
        ({"x": IDS, "m": REAL, "y": Y}, {"unpack": lambda batch: ((batch["x"], batch["m"]), batch["y"])}),
    ],
)
def test_a_hugging_face_mask_in_any_container(batch, options):
    net = bert()
    gradient = gradient_at(net.bert.embeddings, lambda: net(IDS, REAL))
    assert logs(SparsenessCallback(layer="net.bert.embeddings", **options), net, batch) == per_token(gradient)
    maps = FeatureAblation(lambda ids, mask: net(ids, mask).logits).attribute(IDS, None, Y, REAL)
    if "forward" not in options:
        assert logs(SparsenessCallback(FeatureAblation, **options), net, batch) == per_token(maps[..., None])


def test_texts_that_are_tokenised_in_forward():
    def encode(texts, length=None):
        rows = [[int(word) for word in text.split()] for text in texts]
        ids = torch.tensor([row + [0] * ((length or max(map(len, rows))) - len(row)) for row in rows])
        return {"input_ids": ids, "attention_mask": ids > 0}

    net, texts = bert(), [" ".join(map(str, ids[real].tolist())) for ids, real in zip(IDS, REAL, strict=True)]
    options = {"targets": 0, "pool": "mean", "batch_size": 3}
    layer = "bert.encoder.layer.0"
    (row,) = em.run_tcav(
        net, layer, {"c": texts[:4]}, texts[4:], texts, forward=lambda net, x: net(**encode(x)), **options
    ).rows
    (wanted,) = em.run_tcav(net, layer, {"c": encode(texts[:4], 20)}, encode(texts[4:]), encode(texts), **options).rows
    assert (row.effect, row.magnitude, row.p_value) == pytest.approx(
        (wanted.effect, wanted.magnitude, wanted.p_value), 1e-3
    )


@pytest.mark.parametrize("target_mask", [None, REAL.flip(0)])
def test_each_stack_of_an_encoder_and_decoder_has_its_own_mask(target_mask):
    config = hf.T5Config(vocab_size=30, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    net = hf.T5ForConditionalGeneration(config).eval()
    inputs = {"input_ids": IDS, "attention_mask": REAL, "decoder_input_ids": IDS.flip(0)}
    inputs |= {} if target_mask is None else {"decoder_attention_mask": target_mask}

    def forward(model, inputs):
        return model(**inputs).logits.mean(1)

    for layer, real in [("encoder.final_layer_norm", REAL), ("decoder.final_layer_norm", target_mask)]:
        gradient = gradient_at(net.get_submodule(layer), lambda: forward(net, inputs))
        found = logs(SparsenessCallback(layer=f"net.{layer}", forward=forward), net, (inputs, Y))
        assert found == per_token(gradient, torch.ones_like(REAL) if real is None else real)


def test_one_towers_mask_leaves_the_other_alone():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.text, self.patches, self.out = bert(), nn.Linear(3, 8), nn.Linear(8, 2)

        def forward(self, image, input_ids, attention_mask):
            return self.text(input_ids, attention_mask).logits * self.out(self.patches(image).sin().mean(1))

    net, image = Towers(), torch.randn(8, 8, 3)  # as many patches as tokens
    gradient = gradient_at(net.patches, lambda: net(image, IDS, REAL))
    batch = {"image": image, "input_ids": IDS, "attention_mask": REAL, "labels": Y}
    assert logs(SparsenessCallback(layer="net.patches"), net, batch) == per_token(gradient, torch.ones_like(REAL))


@pytest.mark.parametrize("real", [REAL, torch.ones_like(REAL)])
def test_a_mask_that_does_not_fit_is_refused_even_without_padding(real):
    class Shortening(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.conv, self.out = nn.Embedding(30, 4), nn.Conv1d(4, 5, 3), nn.Linear(5, 2)

        def forward(self, input_ids, attention_mask):
            return self.out(self.conv((self.embed(input_ids) * attention_mask[..., None]).mT).sin().mean(2))

    net, batch = Shortening(), {"input_ids": IDS, "attention_mask": real, "labels": Y}
    with pytest.raises(ValueError, match=r"does not fit.*mask=lambda"):
        logs(SparsenessCallback(layer="net.conv"), net, batch)
    with pytest.raises(ValueError, match=r"does not fit.*mask=lambda"):
        em.run_tcav(net, "conv", None, None, batch, cavs=torch.ones(1, 5), targets=0, pool="mean")
    stated = SparsenessCallback(layer="net.conv", mask=lambda inputs: inputs["attention_mask"][:, :6])
    assert logs(stated, net, batch) == per_token(gradient_at(net.conv, lambda: net(IDS, real)).mT, real[:, :6])


def test_a_padded_time_series_stays_flattened():
    class Series(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.out = nn.GRU(8, 4, batch_first=True), nn.Linear(4, 2)

        def forward(self, x, lengths):
            return self.out(self.rnn(x)[0][torch.arange(len(x)), lengths - 1])

    net, x = Series(), torch.randn(8, 8, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(net(x, LENGTHS).gather(1, Y[:, None]).sum(), x)
    wanted = {"val/sparseness": gini(g[real] for g, real in zip(gradient, REAL, strict=True))}
    assert logs(SparsenessCallback(), net, ((x.detach(), LENGTHS), Y)) == close(wanted)


def test_special_tokens_are_never_deleted_and_can_be_left_out():
    net, special, seen = bert(), (torch.arange(8) == 0) | (torch.arange(8) == LENGTHS[:, None] - 1), []
    special[4, 1] = False  # the shortest text keeps one word
    inputs = {"input_ids": IDS, "attention_mask": REAL, "special_tokens_mask": special.long()}
    net.bert.embeddings.word_embeddings.register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    fn.deletion(net, torch.randn(8, 8), inputs, Y, baseline=29)
    assert torch.equal(seen[-1][-8:], torch.where(REAL & ~special, 29, IDS))
    logs(AttributionCallback({"d": em.Deletion(baseline=29)}, layer="net.bert.embeddings"), net, (inputs, Y))
    assert torch.equal(seen[-1][-8:], torch.where(REAL & ~special, 29, IDS))

    gradient = gradient_at(net.bert.embeddings, lambda: net(IDS, REAL))
    for ignore, real in ((False, REAL), (True, REAL & ~special)):
        callback = SparsenessCallback(layer="net.bert.embeddings", ignore_special_tokens=ignore)
        assert logs(callback, net, (inputs, Y)) == per_token(gradient, real)
    with pytest.raises(ValueError, match="return_special_tokens_mask=True"):
        logs(callback, net, ((IDS, REAL), Y))


def test_token_ids_take_the_padding_index_or_a_stated_baseline():
    maps = torch.randn(8, 8)
    net = Text(lambda net, x: x.sum(1), padding_idx=7)
    assert fn.deletion(net, maps, IDS, Y) == fn.deletion(net, maps, IDS, Y, baseline=7)
    assert fn.deletion(net, maps, IDS, Y) != fn.deletion(net, maps, IDS, Y, baseline=0)
    with pytest.raises(ValueError, match=r"baseline=tokenizer.mask_token_id"):
        fn.deletion(Text(lambda net, x: x.sum(1)), maps, IDS, Y)


def test_ties_fall_alike_under_left_and_right_padding():
    net = Text(lambda net, x: x.sum(1), padding_idx=0)
    left = torch.stack([row.roll(8 - int(length)) for row, length in zip(IDS, LENGTHS, strict=True)])
    torch.testing.assert_close(*(fn.perturbation_curves(net, torch.ones(8, 8), ids, Y) for ids in (IDS, left)))


@pytest.mark.parametrize("left", [False, True])
def test_pooling_the_last_real_token(left):
    net = Text(lambda net, x: x.sin().sum(1), padding_idx=0)
    ids = torch.stack([row.roll(left * (8 - int(length))) for row, length in zip(IDS, LENGTHS, strict=True)])
    last = net.embed(IDS[torch.arange(8), LENGTHS - 1])
    cavs = em.run_tcav(net, "embed", {"c": ids[:4]}, ids[4:], ids, targets=0, pool="last").cavs["embed"]
    torch.testing.assert_close(cavs.vectors, em.fit_cavs({"c": last[:4]}, last[4:]).vectors)

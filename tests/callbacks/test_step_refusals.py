"""A step that cannot be followed is refused in its own names, with a line that works and that pickles."""

import copy
import io
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import explainmetrics as em
from explainmetrics.callbacks import SparsenessCallback, TCAVCallback
from tests.support.steps import CONCEPT, NEGATIVES, X, Y, batches, mlp, module_of, saliency_gini, sparseness
from tests.support.trainers import close, validate

CE = F.cross_entropy


def refusal(module, data=None, /, **options):
    with pytest.raises(ValueError, match=r"[Tt]he step") as caught:
        sparseness(module, data, **options)
    assert "lambda" not in str(caught.value)
    return str(caught.value)


def advised(message):
    """The first option that a message spells out, as keywords."""
    names = {}
    for definition in re.findall(r"`(def [^`]+)`", message):
        exec(definition, names)
    return eval(f"dict({re.search(r'`((?:module|output|forward)=[^`]+)`', message)[1]})", names)


def test_two_networks():
    module = module_of(lambda m, b: CE(m.student(b[0]), b[1]) + CE(m.teacher(b[0]), b[1]), student=mlp(), teacher=mlp())
    assert "calls `self.student` and `self.teacher`" in (message := refusal(module))
    assert sparseness(module, **advised(message)) == close(saliency_gini(module.student))


def test_a_backbone_and_a_head():
    net = mlp()
    module = module_of(lambda m, b: CE(m.head(m.backbone(b[0])), b[1]), backbone=net[:4], head=net[4])
    assert sparseness(module, **advised(refusal(module))) == close(saliency_gini(net))


def test_another_head_than_forwards():
    parts = {"backbone": mlp(8), "head": nn.Linear(8, 3), "probe": nn.Linear(8, 3)}
    for loss in (CE, lambda logits, y: logits.argmax(1) == y):
        module = module_of(
            lambda m, b, loss=loss: loss(m.probe(m.backbone(b[0])), b[1]), lambda m, x: m.head(m.backbone(x)), **parts
        )
        assert sparseness(module, **advised(refusal(module))) == close(
            saliency_gini(nn.Sequential(module.backbone, module.probe))
        )


def test_two_outputs_with_a_loss_each():
    def step(m, b):
        return sum(CE(logits, b[1]) for logits in m(b[0]).values())

    module = module_of(step, lambda m, x: {"fine": m.net(x), "coarse": m.other(x)}, net=mlp(), other=mlp())
    assert "'fine', 'coarse'" in (message := refusal(module))
    assert sparseness(module, **advised(message)) == close(saliency_gini(module.net))


def test_an_ensembles_rows():
    def step(m, b):
        return m(b[0]).view(2, -1, 3).softmax(2).mean(0).argmax(1) == b[1]

    module = module_of(step, lambda m, x: torch.cat([m.net(x), m.other(x)]), net=mlp(), other=mlp())
    assert "on 8 samples, and it returns 16 rows, as an ensemble of 2" in (message := refusal(module))
    assert sparseness(module, **advised(message)) == close(saliency_gini(lambda x: module.net(x) + module.other(x)))


def test_an_output_with_positions():
    module = module_of(lambda m, b: m(b[0]), lambda m, x: {"y": m.net(x).view(-1, 2, 3)}, net=mlp(6))
    message = refusal(module)
    assert "shape (8, 2, 3)" in message
    option = advised(message[message.index("`output=") :])
    assert sparseness(module, **option) == close(saliency_gini(module.net, X, Y * 0))


def through_net(m, x):
    return m.net(x)


def with_swapped_weights(m, b):
    m.net[4].weight.data.neg_()
    loss = CE(m.net(b[0]), b[1])
    m.net[4].weight.data.neg_()
    return loss


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda m, b: CE(m(b[0]) + m(b[0].flip(1)), b[1]), "`self.forward` 2 times on windows, views"),
        (lambda m, b: (m(b[0]) + m(b[0].flip(1))).argmax(1), "`self.forward` 2 times on windows, views"),
        (lambda m, b: CE(m(torch.cat([b[0], -b[0]])).view(2, -1, 3).mean(0), b[1]), "on windows, views"),
        (lambda m, b: CE(-m(b[0]), b[1]), "changes its output by `neg` before `cross_entropy`"),
        (lambda m, b: CE(m(b[0]) @ torch.ones(3, 5), b[1]), r"reads it with shape \(8, 5\)"),
        (lambda m, b: (m.net[0](b[0] * 2) @ torch.ones(16, 3)).argmax(1), "of `self.net.0` with other values"),
        (with_swapped_weights, "swap in other weights"),
    ],
)
def test_a_call_that_is_not_the_whole_model(step, words):
    assert re.search(words, refusal(module_of(step, through_net)))


def test_a_later_batch_that_the_step_treats_otherwise():
    def step(m, b):
        return with_swapped_weights(m, b) if len(b[0]) < 8 else CE(m.net(b[0]), b[1])

    assert "otherwise than at its first batch" in refusal(module_of(step))
    with pytest.raises(ValueError, match="otherwise than at its first batch"):
        validate([TCAVCallback("net.0", cavs=torch.eye(16), targets=[1])], module_of(step), batches())
    two = module_of(lambda m, b: (m.net if len(b[0]) == 8 else m.other)(b[0]), net=mlp(), other=mlp())
    assert "`self.other` on this batch" in refusal(two)


def test_the_nodes_of_a_graph():
    def forward(m, x, edges):
        return m.net(x.index_add(0, edges[1], x[edges[0]]))

    edges = torch.tensor([[0, 1, 2], [1, 2, 3]])
    message = refusal(module_of(lambda m, b: CE(m(b[0], edges), b[1]), forward))
    assert "a row for each node" in message
    assert "BatchNorm" not in message


def test_options_that_do_not_fit_the_step():
    module = module_of(lambda m, b: CE(m(b[0])["a"], b[1]), lambda m, x: {"a": m.net(x)}, net=mlp(), idle=mlp())
    assert "calls only `self.forward`" in refusal(module, module="idle")
    assert "other tensors" in refusal(module, batches(lambda x, y: (x, y, -x)), unpack=lambda b: (b[2], b[1]))
    for options, words in [
        ({"module": "nett"}, "Unknown `module` 'nett'. Did you mean 'net'"),
        ({"output": "b"}, "`output='b'` is not in the model's result, which has 'a'"),
        ({"output": "a", "module": "net"}, "which is a tensor of shape"),
        ({"output": "a", "forward": through_net}, "Leave out `module` and `output`"),
    ]:
        with pytest.raises(ValueError, match=words):
            sparseness(module, **options)


def test_labels_that_nothing_shows_do_not_make_every_sample_count():
    module, tcav = module_of(lambda m, b: m.net(b["x"])), TCAVCallback("net.0", cavs=torch.eye(16), targets=[1])
    with pytest.raises(ValueError, match="its entry 'digit' may be them"):
        validate([tcav], module, batches(lambda x, y: {"x": x, "digit": y}))


@pytest.mark.parametrize("examples", [CONCEPT, TensorDataset(CONCEPT)])
def test_bare_examples_beside_a_step_that_changes_its_inputs(examples):
    module = module_of(lambda m, b: CE(m.net(b[0].tanh()), b[1]))
    with pytest.raises(ValueError, match=r"'c' is bare inputs.*`self.net`.*whole batches.*module.net\(pre"):
        validate([TCAVCallback("net.0", {"c": examples}, TensorDataset(NEGATIVES, Y), targets=[1])], module, batches())


def test_the_remedies_for_bare_examples_agree():
    module, options = module_of(lambda m, b: CE(m.net(b[0].tanh()), b[1])), {"targets": [1]}
    whole = TCAVCallback("net.1", {"c": TensorDataset(CONCEPT, Y)}, TensorDataset(NEGATIVES, Y), **options)
    raw = TCAVCallback("net.1", {"c": CONCEPT}, NEGATIVES, forward=lambda m, x: m.net(x.tanh()), **options)
    glue = {"forward": lambda m, x: m.net(x), "unpack": lambda b: (b[0].tanh(), b[1])}
    finished = TCAVCallback("net.1", {"c": CONCEPT.tanh()}, NEGATIVES.tanh(), **glue, **options)
    wanted, *others = (validate([callback], module, batches()) for callback in (whole, raw, finished))
    assert others == [pytest.approx(wanted, abs=1e-5)] * 2


def test_no_error_of_the_model_comes_raw():
    module = module_of(lambda m, b: CE(m.net(b[0]), b[1]))
    with pytest.raises(RuntimeError, match=r"callback's own pass.*RuntimeError: mat1 and mat2.*\n.*`forward=predict`"):
        sparseness(module, forward=lambda m, x: m.net(x[:, :3]))
    with pytest.raises(TypeError, match=r"'c' reached the model as a tensor of shape \(21, 3\)"):
        validate([TCAVCallback("net.0", {"c": X[:, :3]}, NEGATIVES, targets=[1])], module, batches())
    keyed = module_of(lambda m, b: CE(m.net(b["x"] * 2), b["y"]))
    tcav = TCAVCallback("net.0", {"c": TensorDataset(X, Y)}, TensorDataset(NEGATIVES, Y), targets=[1])
    with pytest.raises(TypeError, match="'c' yields batches that cannot be read like the evaluated ones"):
        validate([tcav], keyed, batches(lambda x, y: {"x": x, "y": y}))


def test_callbacks_pickle_with_their_lambdas():
    module, column = module_of(lambda m, b: CE(m.net(b[0]), b[1])), 1
    ours = [
        SparsenessCallback(output=lambda logits: logits[:, column], unpack=lambda b: b, mask=lambda x: x == x),
        TCAVCallback("net.0", {"c": CONCEPT}, NEGATIVES, targets=[1], forward=lambda m, x: m.net(x)),
    ]
    wanted = validate(ours, module, batches())
    for callback in ours:  # Lightning lends the module's own methods to every callback
        del callback.log, callback.log_dict
    torch.save(ours, stream := io.BytesIO())
    for again in (torch.load(io.BytesIO(stream.getvalue()), weights_only=False), copy.deepcopy(ours)):
        assert validate(again, module, batches()) == wanted
    assert pickle.loads(pickle.dumps(em.Segmentation(0, forward=lambda m, x: x))).forward(None, 3) == 3


def test_a_lambda_that_holds_a_model_is_not_pickled_with_a_stale_copy():
    net = mlp()
    with pytest.raises((AttributeError, pickle.PicklingError)):
        pickle.dumps(SparsenessCallback(forward=lambda module, x: net(x)))

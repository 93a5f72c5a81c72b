"""Watching a step changes nothing that the user's own run computes, logs or keeps."""

import copy
import pickle
from functools import cache

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import MeanMetric

from explainmetrics.callbacks import SparsenessCallback, TCAVCallback
from tests.support.steps import (
    CONCEPT,
    NEGATIVES,
    X,
    Y,
    batches,
    check_study,
    gradient,
    mlp,
    module_of,
    saliency_gini,
    sparseness,
)
from tests.support.trainers import close, gini, logged, trainer, validate

CE = F.cross_entropy


def both(layer="net.0"):
    return [SparsenessCallback(), TCAVCallback(layer, {"c": batches(x=CONCEPT)}, batches(x=NEGATIVES), targets=[1])]


def test_training_and_the_users_values_are_bit_identical():
    def run(ours):
        def step(m, b):
            x = b[0] + torch.randn_like(b[0])
            m.log("before", x.mean(), batch_size=len(x))
            m.inputs.update(x)
            m.kept.append(len(x))
            loss = CE(m.net(x), b[1])
            m.log("loss", loss, batch_size=len(x))
            outside.append(loss.item())
            return loss

        L.seed_everything(0, verbose=False)
        outside, module = [], module_of(step, net=mlp(), inputs=MeanMetric(), kept=[])
        module.net.insert(2, nn.Dropout())
        fitting = trainer(ours)
        fitting.fit(module, batches(), batches())
        own = {key: value for key, value in logged(fitting).items() if not key.startswith("val/")}
        return module.state_dict(), own, outside, module.kept, module.inputs.compute(), torch.rand(1)

    torch.testing.assert_close(run(both()), run([]), rtol=0, atol=0)


def test_a_forward_that_logs_and_collects_does_so_once():
    def forward(m, x, y):
        logits = m.net(x)
        m.log("rows", float(len(x)), reduce_fx="sum", batch_size=1)
        m.kept.append(len(x))
        return {"loss": CE(logits, y), "logits": logits}

    module = module_of(lambda m, b: m(b[0] * 2, b[1]), forward, net=mlp(), kept=[])
    assert validate(both(), module, batches())["rows"] == 21
    assert module.kept == [8, 8, 5]


def test_a_transformer_keeps_its_fused_kernels():
    def run(ours):
        outputs = []
        module = module_of(lambda m, b: outputs.append(m(b[0])) or CE(outputs[-1], b[1]), forward, net=net)
        return validate(ours, module, batches()), torch.cat(outputs)

    def forward(m, x):
        return m.net[2](m.net[1](m.net[0](x[..., None])).mean(1))

    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    net = nn.Sequential(nn.Linear(1, 16), layer, nn.Linear(16, 3)).eval()
    (found, watched), (_, alone) = run([SparsenessCallback()]), run([])
    unfused = forward(module_of(None, net=net), X.clone().requires_grad_())
    assert torch.equal(watched, alone)
    assert not torch.equal(unfused, alone)
    assert found == close({"val/sparseness": saliency_gini(lambda x: forward(module_of(None, net=net), x))})


def test_nothing_stays_patched_even_after_an_error():
    def step(m, b):
        return m.net(b[0][:, :3]) if torch.equal(b[0], X[16:]) else CE(m.net(b[0] * 2), b[1])

    class Changing(L.Callback):
        def on_validation_batch_start(self, *args):
            pass

    module = module_of(step)
    run = trainer([*both(), other := Changing()])
    with pytest.raises(RuntimeError, match=r"^mat1 and mat2"):
        run.validate(module, batches())
    shadowed = {"forward", "_call_impl", "validation_step", "on_validation_batch_start"}
    assert not [x for x in (*module.modules(), run.strategy, other) if shadowed & vars(x).keys()]
    assert "log" not in vars(module)
    assert not torch.overrides.has_torch_function((X,))


def test_examples_reach_no_callback_that_only_looks():
    class Looking(L.Callback):
        def on_validation_batch_start(self, trainer, module, batch, batch_idx):
            seen.append(len(batch[0]))

    seen, module = [], module_of(lambda m, b: CE(m.net(b[0] * 2), b[1]))
    check_study(module, module.net, prepare=lambda x: x * 2, others=[Looking()])
    assert seen == [8, 8, 5]


@pytest.mark.parametrize("part", ["the module", "a part", "in place"])
def test_a_compiled_model_is_followed_and_compiled_no_more_often(part):
    def run(ours):
        def backend(graph, inputs):
            compiled.append(graph)
            return lambda *args: ran.append(1) or graph(*args)

        torch.compiler.reset()
        compiled, ran, module = [], [], module_of(lambda m, b: CE(m.net(b[0].tanh()), b[1]), net=nn.Sequential(net))
        if part == "a part":
            module.net = torch.compile(module.net, backend=backend)
        elif part == "in place":
            module.net = Block(net)
            module.net.compile(backend=backend)
        found = validate(ours, torch.compile(module, backend=backend) if part == "the module" else module, batches())
        return found, (len(compiled), len(ran))

    net = mlp()
    (found, counts), (_, alone) = run([SparsenessCallback()]), run([])
    assert found == close({"val/sparseness": saliency_gini(net, X.tanh())})
    assert counts == alone
    assert alone[1] == 3


class Block(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)


def test_lazy_weights_and_global_caches_pass_gradients_in_inference_mode():
    @cache
    def weights(rows):
        return torch.linspace(1, 2, 10).repeat(rows, 1)

    net = nn.Sequential(nn.LazyLinear(16), nn.Tanh(), nn.LazyLinear(3))
    module = module_of(lambda m, b: CE(m(b[0]), b[1]), lambda m, x: m.net(x * weights(len(x))), net=net)
    assert sparseness(module) == close(saliency_gini(module))


def test_our_pass_starts_from_the_state_of_the_steps():
    def forward(m, x):
        logits = m.net(x * m.carried)
        m.carried = m.carried.roll(1)
        return logits

    module = module_of(lambda m, b: CE(m(b[0]), b[1]), forward, net=mlp(), carried=(start := torch.linspace(0, 3, 10)))
    carried = torch.stack([start.roll(row // 8) for row in range(21)])
    assert sparseness(module) == close(gini(gradient(lambda x: module.net(x * carried)[range(21), Y], X)))
    assert torch.equal(module.carried, start.roll(3))


def test_a_step_with_dropout_on_is_measured_in_eval_mode():
    module = module_of(lambda m, b: CE(m.net.train()(b[0]), b[1]))
    module.net.insert(2, nn.Dropout())
    assert sparseness(module) == close(saliency_gini(module.net.eval()))


def test_the_test_step_and_several_loaders():
    module, run = module_of(lambda m, b: CE(m.net(b[0].tanh()), b[1])), trainer(both())
    found = run.test(module, [batches(), batches(x=CONCEPT)], verbose=False)
    for number, x in enumerate((X, CONCEPT)):
        assert found[number][f"test/sparseness/dataloader_idx_{number}"] == close(saliency_gini(module.net, x.tanh()))


@pytest.mark.parametrize("copy_of", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_that_the_step_makes_of_the_model_is_its_own(copy_of):
    def step(m, b):
        loss = CE(m.net(b[0]), b[1])
        copies.append(copy_of(m.net))
        return loss

    copies, module = [], module_of(step)
    assert sparseness(module) == close(saliency_gini(module.net))
    before = module.net(X)
    nn.init.zeros_(module.net[0].weight)
    with torch.no_grad():
        assert all(torch.equal(net(X), before) for net in copies)


def test_a_step_may_use_function_transforms():
    module = module_of(lambda m, b: CE(m.net(b[0]), b[1]) + torch.vmap(torch.func.jacrev(m.net))(b[0]).norm())
    trainer([SparsenessCallback()], inference_mode=False).validate(module, batches(), verbose=False)
    assert module.trainer.callback_metrics["val/sparseness"] == close(saliency_gini(module.net))

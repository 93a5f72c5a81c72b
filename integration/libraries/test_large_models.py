"""Models as Accelerate and transformers prepare them: under hidden autocast, offloaded and with checkpointing."""

import copy

import pytest
import torch
from accelerate import cpu_offload
from accelerate.utils import convert_outputs_to_fp32
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, OPTConfig, OPTForSequenceClassification

import explainmetrics as em
from tests.support.trainers import CONCEPTS, NEGATIVES, Model, X, Y, close


@pytest.mark.parametrize("explainer", ["saliency", "integrated_gradients"])
def test_small_gradients_survive_float16_inside_forward(explainer):
    model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 3))
    model[0].weight.data /= 1000
    model[2].weight.data /= 1000
    x = 1000 * torch.randn(8, 20)
    wanted = em.explain(model, x, explainer, target=0)
    model._original_forward = model.forward  # as `prepare` does, which has no float16 on a CPU
    wrapped = model.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.float16)(model.forward))
    assert (em.explain(model, x, explainer, target=0) - wanted).norm() < 0.003 * wanted.norm()
    assert model.forward is wrapped


def test_offloaded_weights():
    def measure(model):
        table = em.evaluate(model, (X, Y), [em.Sparseness(), em.Deletion()], ["saliency", "grad_cam"], progress=False)
        report = em.run_tcav(model, "1", CONCEPTS, NEGATIVES, (X, Y), targets=[0], progress=False)
        return [*table.means().values(), *(row.magnitude for row in report.rows)]

    plain = Model().net
    offloaded = cpu_offload(copy.deepcopy(plain), torch.device("cpu"))
    assert measure(offloaded) == close(measure(plain), 1e-5)
    assert all(weight.is_meta for weight in offloaded.parameters())
    with pytest.raises(ValueError, match="offloaded"):
        em.functional.parameter_randomisation(offloaded, "saliency", X)


def saved_bytes(run):
    """The most that autograd holds at once."""
    held, most = [0], [0]

    class Saved:
        def __init__(self, tensor):
            self.tensor, self.size = tensor.detach(), tensor.nbytes * (not isinstance(tensor._base, nn.Parameter))
            held[0] += self.size
            most[0] = max(most[0], held[0])

        def __del__(self):
            held[0] -= self.size

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        return run(), most[0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_that_trains_with_checkpointing_is_explained_in_that_memory(reentrant):
    sizes = {"hidden_size": 32, "word_embed_proj_dim": 32, "ffn_dim": 128, "num_attention_heads": 2}
    model = OPTForSequenceClassification(OPTConfig(vocab_size=50, num_hidden_layers=8, dropout=0.5, **sizes))
    inputs, layers = (
        {"input_ids": torch.randint(2, 50, (4, 64))},
        ["model.decoder.embed_tokens", "model.decoder.layers.3.self_attn.v_proj"],
    )

    def explain():
        return [em.explain(model, inputs, layer=layer, target=0) for layer in layers]

    wanted, plain = saved_bytes(explain)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    found, ours = saved_bytes(explain)
    _, training = saved_bytes(lambda: model.train()(**inputs).logits.sum().backward())
    torch.testing.assert_close(found, wanted)
    assert ours < min(1.5 * training, plain / 3)
    assert all(part.training for part in model.modules())


def test_the_next_token_takes_only_the_logits_that_it_needs():
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2))
    ids, lengths, seen = torch.randint(50, (3, 20)), torch.tensor([20, 7, 12]), []
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(20) < lengths[:, None]).long()}
    wanted = model(**inputs).logits[range(3), lengths - 1]
    model.lm_head.register_forward_hook(lambda module, args, output: seen.append(output.shape[1]))
    torch.testing.assert_close(em.NextToken()(model, inputs), wanted)
    assert seen == [3]


def test_strict_determinism_is_tried_first():
    class Fussy(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            relaxed.append(torch.is_deterministic_algorithms_warn_only_enabled())
            if has_no_kernel:
                torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
            return gradient

    model, x = nn.Linear(4, 2), torch.randn(3, 4)
    torch.use_deterministic_algorithms(True)
    try:
        for has_no_kernel in (False, True):
            relaxed = []
            torch.testing.assert_close(em.explain(lambda x: model(Fussy.apply(x)), x), em.explain(model, x))
            assert (any(relaxed), torch.is_deterministic_algorithms_warn_only_enabled()) == (has_no_kernel, False)
    finally:
        torch.use_deterministic_algorithms(False)

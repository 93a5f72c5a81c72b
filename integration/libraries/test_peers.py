"""Equality with the real pytorch-concepts, Captum and Quantus, wherever a definition is shared."""

import numpy as np
import pytest
import quantus
import shap
import torch
from captum.attr import IntegratedGradients, LayerGradCam, NoiseTunnel, Saliency
from captum.concept import TCAV, Concept
from captum.metrics import infidelity, sensitivity_max
from torch import nn
from torch.utils.data import DataLoader
from torch_concepts import AnnotatedTensor, Annotations
from torch_concepts.nn.functional import tcav_score as their_tcav_score

import explainmetrics as em
from explainmetrics import functional as fn
from tests.support.metric_cases import CAVS, INPUTS, LABELS, MODEL
from tests.support.trainers import CONCEPTS, NEGATIVES, REGIONS, Model, X, Y

QUIET = {"disable_warnings": True, "return_aggregate": False}


def annotated(x):
    annotations = Annotations(labels=["round", "colour"], states=[["0"], ["red", "blue"]], cardinalities=[1, 2])
    return AnnotatedTensor(MODEL(x), annotations)


@pytest.mark.parametrize("target", [0, np.int64(1), -1, "round", ("colour", "red"), ("colour", "blue")])
def test_tcav_score_equals_pytorch_concepts(target):
    theirs = their_tcav_score(INPUTS, annotated, CAVS, target)
    torch.testing.assert_close(fn.tcav_score(INPUTS, annotated, CAVS, target), theirs)
    with torch.inference_mode():
        torch.testing.assert_close(em.TCAVScore(annotated, CAVS, target)(INPUTS), theirs)


@pytest.mark.parametrize("target", [True, "colour", "square", ("colour", "green")])
def test_errors_equal_pytorch_concepts(target):
    with pytest.raises((TypeError, ValueError)) as theirs:
        their_tcav_score(INPUTS, annotated, CAVS, target)
    with pytest.raises(theirs.type):
        fn.tcav_score(INPUTS, annotated, CAVS, target)


def test_labels_with_a_named_state():
    metric = em.TCAVScore(annotated, CAVS, ("colour", "blue"))
    torch.testing.assert_close(
        metric(INPUTS, torch.eye(3)[LABELS]), their_tcav_score(INPUTS[LABELS == 2], MODEL, CAVS, 2)
    )
    with pytest.raises(ValueError, match="0/1 matrix"):
        metric(INPUTS, LABELS)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_study_equals_captums_sign_count_and_pytorch_concepts(tmp_path):
    net = Model().net.eval()
    net[5].weight.data *= 3  # bends the head enough that sensitivities differ in sign
    sets = [Concept(i, str(i), DataLoader(x, batch_size=8)) for i, x in enumerate([CONCEPTS["busy"], NEGATIVES])]
    tcav = TCAV(net, ["3"], save_path=str(tmp_path))
    theirs = tcav.interpret(X, [sets], target=1)["0-1"]["3"]
    cavs = tcav.cavs["0-1"]["3"].stats["weights"]
    rows = em.run_tcav(net, "3", None, None, X, cavs=cavs, targets=[1], progress=False).rows
    scores = [row.score for row in rows]
    assert 0 < scores[0] < 1
    assert scores == pytest.approx(theirs["sign_count"].tolist())
    assert scores == pytest.approx(their_tcav_score(net[:4](X), net[4:], cavs, 1).tolist())
    assert [row.magnitude for row in rows] == pytest.approx((theirs["magnitude"] / cavs.norm(dim=1)).tolist(), 1e-4)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda maps, _, **options: fn.sparseness(maps, **options), quantus.Sparseness(**QUIET)),
        (lambda maps, _, **options: fn.complexity(maps, **options), quantus.Complexity(**QUIET)),
        (fn.pointing_game, quantus.PointingGame(**QUIET)),
        (fn.relevance_mass_accuracy, quantus.RelevanceMassAccuracy(abs=True, **QUIET)),
        (fn.relevance_rank_accuracy, quantus.RelevanceRankAccuracy(**QUIET)),
    ],
)
def test_map_metrics_equal_quantus(ours, theirs):
    maps = IntegratedGradients(Model().eval()).attribute(X, target=Y).detach()
    scores = theirs(None, X.numpy(), Y.numpy(), maps.numpy(), REGIONS[:, None].numpy(), channel_first=True)
    np.testing.assert_allclose(ours(maps, REGIONS, reduction="none"), np.array(scores, float), atol=1e-5)


def test_quantus_counts_channels_as_features():
    maps = torch.randn(4, 3, 6, 6).numpy()
    scores = quantus.Sparseness(**QUIET)(None, maps, np.zeros(4, int), maps, channel_first=True)
    np.testing.assert_allclose(fn.sparseness(maps, channel_dim=None, reduction="none"), scores, atol=1e-5)


def test_the_deletion_curve_equals_quantus_pixel_flipping():
    net, maps = nn.Sequential(Model().net).eval(), torch.randn_like(X)
    flipping = quantus.PixelFlipping(features_in_step=6, perturb_baseline=0.0, **QUIET)
    curves = flipping(net, X.numpy(), Y.numpy(), maps.numpy(), channel_first=True)
    np.testing.assert_allclose(fn.perturbation_curves(net, maps, X, Y, steps=6)[:, 1:], curves, atol=1e-6)


def test_where_quantus_differs():
    """The cases in the docs' table of differences."""

    def theirs(metric, maps, regions=None):
        maps, regions = maps.numpy(), None if regions is None else regions.numpy()
        return metric(None, maps, np.zeros(len(maps), int), maps, regions, channel_first=True)

    faint = X[:2] * torch.tensor([1, 1e7]).view(2, 1, 1, 1)
    assert theirs(quantus.Sparseness(**QUIET), faint)[0] < 0.5 * fn.sparseness(faint, reduction="none")[0]
    maps, regions = torch.cat([torch.ones_like(X[:1]), X[:1]]), torch.zeros(2, 1, 6, 6)
    regions[0, 0, 0] = 1
    assert list(theirs(quantus.PointingGame(**QUIET), maps, regions)) == [1, 1]
    np.testing.assert_allclose(fn.pointing_game(maps, regions, reduction="none"), [1 / 6, np.nan])


def shown(run):
    """What a function of ours gives for the test model, and the changed batches that it shows that model."""
    net, seen = Model().net.eval(), []
    with net.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach().clone())):
        scores = run(net)
    return net, scores, [x for rows in seen for x in rows.split(len(X)) if x.shape == X.shape and not torch.equal(x, X)]


@pytest.mark.parametrize("noise", [None, 0.5])
def test_infidelity_equals_captums(noise):
    maps = em.explain(Model().net, X, "input_x_gradient" if noise is None else "saliency", target=Y)
    maps = maps if noise is None else em.layer_gradients(nn.Sequential(nn.Identity(), Model().net), "0", X, Y)
    net, ours, seen = shown(lambda net: fn.infidelity(net, maps, X, Y, noise=noise, reduction="none"))
    changed = torch.stack(seen, 1).flatten(0, 1)

    def perturb(inputs):
        return (inputs != changed).float() if noise is None else inputs - changed, changed

    theirs = infidelity(net, perturb, X, maps, target=Y, n_perturb_samples=30, normalize=True)
    falls = torch.stack([(net(X) - net(x)).gather(1, Y[:, None])[:, 0] for x in seen])
    torch.testing.assert_close(ours, theirs / falls.square().mean(0), atol=1e-5, rtol=0)


def test_max_sensitivity_equals_captums():
    net, ours, seen = shown(lambda net: fn.max_sensitivity(net, "saliency", X, Y, reduction="none"))
    changed = torch.stack(seen, 1)
    assert 0.0199 < (changed - X[:, None]).abs().max() <= 0.020001
    theirs = sensitivity_max(Saliency(net).attribute, X, lambda inputs: changed.flatten(0, 1), target=Y)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


def test_faithfulness_correlation_equals_quantus(monkeypatch):
    maps = torch.randn_like(X) + em.explain(Model().net, X, "input_x_gradient", target=Y)
    net, ours, seen = shown(lambda net: fn.faithfulness_correlation(net, maps, X, Y, share=0.25, reduction="none"))
    subsets = iter([row.flatten().nonzero()[:, 0].numpy() for x in seen for row in x != X])
    monkeypatch.setattr(np.random, "choice", lambda *args, **kwargs: next(subsets))
    peer = quantus.FaithfulnessCorrelation(nr_runs=30, subset_size=9, perturb_baseline=0.0, normalise=False, **QUIET)
    theirs = peer(net, X.numpy(), Y.numpy(), maps.numpy(), channel_first=True, softmax=False)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("shape", [(3, 30, 41), (1, 9, 9)])
@pytest.mark.parametrize("blur", [1, 7])
def test_imputation_equals_quantus(shape, blur):
    images = torch.rand(3, *shape)
    maps = nn.functional.avg_pool2d(torch.rand(3, 1, *shape[1:]), blur, 1, blur // 2)[:, 0]
    removed = maps > torch.stack([x.quantile(q) for x, q in zip(maps, (0.02, 0.5, 0.9), strict=True)])[:, None, None]
    for ours, image, holes in zip(fn.impute(images, removed), images, removed, strict=True):
        theirs = quantus.noisy_linear_imputation(image.numpy(), holes.flatten().nonzero()[:, 0].numpy(), noise=0)
        np.testing.assert_allclose(ours, theirs.reshape(shape), atol=5e-4)


def test_the_named_explainers_are_captums():
    net = Model().net.eval()
    torch.testing.assert_close(
        em.explain(net, X, "integrated_gradients", target=Y),
        IntegratedGradients(net).attribute(X, target=Y),
        check_dtype=False,
    )
    for layer, module in ((None, net[2]), ("0", net[0])):
        coarse = LayerGradCam(net, module).attribute(X, Y, relu_attributions=True)
        wanted = LayerGradCam.interpolate(coarse, (6, 6), "bilinear")
        torch.testing.assert_close(em.explain(net, X, "grad_cam", target=Y, layer=layer), wanted)
    smooth = NoiseTunnel(Saliency(net)).attribute(X[:4], target=Y[:4], nt_samples=400, stdevs=0.6)
    assert (
        torch.cosine_similarity(em.explain(net, X[:4], "smoothgrad", target=Y[:4]).flatten(), smooth.flatten(), 0)
        > 0.98
    )


def test_shap_values_score_as_their_class_or_ask_for_it():
    rows = INPUTS[:4].double().numpy()
    explanation = shap.KernelExplainer(lambda x: MODEL(torch.tensor(x).float()).detach().numpy(), 0 * rows[:1])(rows)
    picked = torch.tensor(explanation.values[..., 1])
    assert fn.sparseness(explanation[..., 1]) == fn.sparseness(picked)
    assert fn.deletion(MODEL, explanation[:, :, 1], rows, [1] * 4) == fn.deletion(MODEL, picked, rows, [1] * 4)
    for refused in [
        lambda: fn.sparseness(explanation),
        lambda: fn.sparseness(list(np.moveaxis(explanation.values, -1, 0))),
        lambda: fn.deletion(MODEL, explanation.values, rows),
        lambda: em.explain(MODEL, rows, lambda *_: explanation.values),
    ]:
        with pytest.raises((ValueError, TypeError), match=r"[Pp]ick the class"):
            refused()

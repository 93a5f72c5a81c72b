import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC

from explainmetrics import CAVs, TCAVScore, fit_cavs, fit_cavs_from_labels

solvers = pytest.mark.parametrize("solver", ["pattern", "logistic"])


def sets(n, m, d, shift=1.0):
    return (torch.randn(n, d) + shift * torch.randn(d) / d**0.5).relu(), torch.randn(m, d).relu()


def assert_matches(cavs, estimator, positive, negative):
    x, y = torch.cat([positive, negative]).numpy(), np.arange(len(positive) + len(negative)) < len(positive)
    w, b = estimator.fit(x, y).coef_[0], estimator.intercept_[0]
    assert cavs.vectors[0].double().numpy() @ w / np.linalg.norm(w) >= 0.999_999
    assert cavs.bias.item() == pytest.approx(b / np.linalg.norm(w), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("size", [(30, 50, 300), (200, 90, 10), (400, 300, 800)])
def test_pattern_is_the_difference_of_means(size):
    positive, negative = (x + 1000 for x in sets(*size))
    cavs = fit_cavs({"a": positive}, negative)
    means = positive.double().mean(0), negative.double().mean(0)
    unit = (means[0] - means[1]) / (means[0] - means[1]).norm()
    torch.testing.assert_close(cavs.vectors[0], unit.float())
    torch.testing.assert_close(cavs.bias[0], (-unit @ (means[0] + means[1]) / 2).float())


@pytest.mark.parametrize("size", [(30, 70, 300), (40, 40, 80), (300, 100, 20), (5, 5, 1)])
@pytest.mark.parametrize(("scale", "shift"), [(1e-3, 1), (1, 1), (1, 8), (300, 1), (300, 8)])
def test_logistic_reaches_scikit_learns_optimum(size, scale, shift):
    positive, negative = (x.double() * scale for x in sets(*size, shift))
    tight = LogisticRegression(solver="newton-cholesky", tol=1e-13, max_iter=1000)
    assert_matches(fit_cavs({"a": positive}, negative, solver="logistic"), tight, positive, negative)


def test_logistic_with_features_of_very_different_scales():
    positive, negative = (x.double() * torch.logspace(-2, 6, 12) for x in sets(60, 80, 12))
    tight = LogisticRegression(solver="newton-cholesky", tol=1e-13, max_iter=1000)
    assert_matches(fit_cavs({"a": positive}, negative, solver="logistic"), tight, positive, negative)


def test_many_examples_need_no_square_matrix():
    x, truth = torch.randn(100_000, 64), torch.randn(64) / 4  # a Gram matrix would take 80 GB
    cavs = fit_cavs_from_labels(x, torch.rand(len(x)) < (x @ truth).sigmoid(), solver="logistic")
    assert torch.cosine_similarity(cavs.vectors[0], truth, dim=0) > 0.998


def test_an_estimator_is_copied_seeded_and_given_raw_activations():
    positive, negative = sets(40, 40, 10)
    estimator = LinearSVC()
    cavs = fit_cavs({"a": positive + 5}, negative + 5, solver=estimator)
    assert not hasattr(estimator, "coef_")
    assert_matches(cavs, estimator, positive + 5, negative + 5)
    twice = [fit_cavs({"a": positive}, negative, solver=SGDClassifier()).vectors for _ in range(2)]
    assert torch.equal(*twice)


@solvers
def test_accuracy_is_held_out_and_balanced(solver):
    noise = {i: torch.randn(20, 500) for i in range(30)}  # separable, so training accuracy would be 1
    assert fit_cavs(noise, torch.randn(100, 500), solver=solver).accuracy.mean() == pytest.approx(0.5, abs=0.05)
    # Unit normals 2 apart: the best balanced accuracy is Phi(1).
    apart = fit_cavs({"a": torch.randn(3000, 1) + 2}, torch.randn(3000, 1), solver=solver)
    assert apart.accuracy.item() == pytest.approx(0.841, abs=0.02)


@solvers
def test_labels_relative_sets_and_order_agree(solver):
    blocks = {name: torch.randn(12, 5, 10) + i for i, name in enumerate("abc")}
    state = torch.get_rng_state()
    relative = fit_cavs(blocks, solver=solver)
    labels = torch.eye(3).repeat_interleave(12, dim=0)
    labelled = fit_cavs_from_labels(torch.cat(list(blocks.values())), labels, list("abc"), solver=solver)
    torch.testing.assert_close(labelled.vectors, relative.vectors)
    torch.testing.assert_close(labelled.accuracy, relative.accuracy)
    assert torch.equal(fit_cavs(dict(reversed(blocks.items())), solver=solver).vectors.flip(0), relative.vectors)
    assert torch.equal(torch.get_rng_state(), state)


@solvers
def test_grad_and_autocast_modes_do_not_matter(solver):
    positive, negative = (x.bfloat16() for x in sets(10, 10, 30))
    expected = fit_cavs({"a": positive.float().requires_grad_()}, negative.float().numpy(), solver=solver)
    with torch.inference_mode(), torch.autocast("cpu"):
        found = fit_cavs({"a": positive.clone()}, negative.clone(), solver=solver)
    assert torch.equal(found.vectors, expected.vectors)
    assert not found.vectors.is_inference()


def test_saving(tmp_path):
    cavs = fit_cavs({np.str_("縞"): torch.randn(5, 4), 7: torch.randn(5, 4)})
    cavs.save(file := tmp_path / "cavs.pt")
    loaded = CAVs.load(file)
    assert loaded.names == TCAVScore(None, loaded).names == ["縞", "7"]
    assert all(torch.equal(getattr(loaded, name), getattr(cavs, name)) for name in ("vectors", "bias", "accuracy"))
    torch.save({**torch.load(file, weights_only=True), "version": 3}, file)
    with pytest.raises(ValueError, match="Upgrade explainmetrics"):
        CAVs.load(file)


A, B = torch.randn(2, 8, 6, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_cavs({}, B), "at least one name"),
        (lambda: fit_cavs({"a": A}), "second concept"),
        (lambda: fit_cavs({"a": A[:0]}, B), "'a' has 0 examples"),
        (lambda: fit_cavs({"a": A}, B[:1]), "`negatives` has 1 examples"),
        (lambda: fit_cavs({"a": A}, B.view(8, 2, 3)), "one layer"),
        (lambda: fit_cavs({"a": A}, A.flip(0)), "identical"),
        (lambda: fit_cavs({"a": A}, A.repeat(2, 1), solver="logistic"), "identical"),
        (lambda: fit_cavs({"a": A.log()}, B), "NaN or inf"),
        (lambda: fit_cavs({1: A, "1": B}), "used twice"),
        (lambda: fit_cavs({"a": A}, B, solver="svm"), "'pattern', 'logistic'"),
        (lambda: fit_cavs({"a": A}, B, solver=KNeighborsClassifier()), "linear estimator"),
        (lambda: fit_cavs_from_labels(A, torch.arange(8)), "0 or 1"),
        (lambda: fit_cavs_from_labels(A, torch.ones(8, 1)), "without concept '0'"),
        (lambda: fit_cavs_from_labels(A, torch.ones(7, 1)), r"\(8, n_concepts\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("scale", [1, 30, 100, 300, 1000, 100_000])
def test_logistic_on_low_rank_activations(scale):
    basis = torch.linalg.qr(torch.randn(256, 6, dtype=torch.float64)).Q.T
    positive, negative = (torch.randn(2, 50, 6).double() + torch.tensor([0.3, 0]).view(2, 1, 1)) * 16 * scale
    wide, narrow = (
        fit_cavs({"a": positive @ m}, negative @ m, solver="logistic") for m in (basis, torch.eye(6).double())
    )
    assert wide.vectors[0] @ (narrow.vectors[0] @ basis) > 0.9999


def test_a_large_feature_or_a_rare_side_does_not_hide_a_difference():
    x = torch.randn(100_000, 2) + torch.tensor([300, 1e7])
    x[:, 1], x[:5, 0] = 1e7, 294
    rare = torch.arange(len(x)) < 5
    assert fit_cavs_from_labels(x[:, :1], ~rare).vectors.tolist() == [[1]]
    assert fit_cavs({"a": x[:5, [0, 0, 1]]}, x[5:50, [0, 0, 1]]).vectors[0, 0] < -0.7


@pytest.mark.parametrize("kind", ["plain", "rare", "large", "separable"])
def test_logistic_on_many_examples_reaches_the_optimum(kind):
    x = torch.randn(6000, 64).double()
    y = torch.rand(6000) < (x[:, :4].sum(1) * (1000 if kind == "separable" else 1)).sigmoid()
    if kind == "rare":
        x[:, 32:] *= 30 * (torch.rand(6000, 32) < 0.002)
    x = (x[:, :20] @ torch.randn(20, 64).double()) * 100 if kind == "large" else x
    best = LogisticRegression(solver="newton-cholesky", tol=1e-12, max_iter=500).fit(x.numpy(), y.numpy()).coef_[0]
    found = fit_cavs_from_labels(x, y, solver="logistic").vectors[0].numpy()
    assert np.linalg.norm(found - best / np.linalg.norm(best)) < 2e-3

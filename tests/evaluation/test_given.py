"""Attributions that were made elsewhere score as the explainer that made them does."""

import numpy as np
import pandas as pd
import pytest
import shap
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import explainmetrics as em
from tests.support.results import BINARY, METRICS, MLP, X, Y, evaluate


def of_output(model, index):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(model(x)[:, index].sum(), x)[0] * X


EVERY_CLASS = torch.stack([of_output(MLP, index) for index in range(3)], -1)
MAPS = EVERY_CLASS[range(40), :, Y]


def assert_scores_alike(given, model=MLP, data=(X, Y), **options):
    scores = evaluate(model, data, METRICS, {"given": given, "live": "input_x_gradient"}, **options).scores
    torch.testing.assert_close(scores["given"], scores["live"], atol=1e-5, rtol=0)


def saved(name):
    np.save(name, MAPS.numpy()) if name.endswith("npy") else torch.save(MAPS, name)
    return name


FORMS = {
    "tensor": lambda: MAPS,
    "array": lambda: MAPS.double().numpy(),
    "list": lambda: list(MAPS),
    "npy": lambda: saved("maps.npy"),
    "pt": lambda: saved("maps.pt"),
    "mapped": lambda: np.load(saved("maps.npy"), mmap_mode="r"),
    "classes last": lambda: EVERY_CLASS.numpy(),
    "shap": lambda: shap.Explanation(EVERY_CLASS.numpy(), np.zeros((40, 3)), X.numpy()),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_under_a_shuffling_loader_and_a_subset(form):
    assert_scores_alike(FORMS[form](), data=DataLoader(TensorDataset(X, Y), 7, shuffle=True), batch_size=3)
    assert_scores_alike(FORMS[form](), max_samples=11)


def test_a_single_outputs_attributions_are_turned_round_for_class_zero():
    data, maps = (X, Y % 2), of_output(BINARY, 0)
    assert_scores_alike(shap.Explanation(maps.numpy(), np.zeros(40), X.numpy()), BINARY, data)
    assert_scores_alike((maps, {"of": "output"}), BINARY, data)
    assert_scores_alike((maps * (2 * (Y % 2) - 1)[:, None], {"of": "class"}), BINARY, data)
    with pytest.raises(ValueError, match="'of': 'output'"):
        assert_scores_alike(maps, BINARY, data)


def test_columns_are_matched_by_name():
    frame, maps = (pd.DataFrame(x.numpy(), columns=list("abcdef")) for x in (X, MAPS))
    assert_scores_alike(maps[list("fedcba")], data=(frame, Y))


def test_texts_may_be_padded_further_or_not_at_all():
    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(9, 4, padding_idx=0), nn.Linear(4, 3)

        def forward(self, ids):
            return self.head(self.embedding(ids).sum(1))

    ids = torch.tensor([[1, 2, 3, 0, 0], [4, 5, 0, 0, 0], [6, 7, 8, 1, 2], [3, 4, 5, 6, 0]])
    maps, batches = (ids**2).float(), [(ids[:2, :3], Y[:2]), (ids[2:], Y[2:4])]
    ragged = [row[row > 0] for row in maps]
    wanted = torch.stack([em.functional.sparseness(row[None]) for row in ragged])
    for layer in (None, "embedding"):
        for given in (maps, ragged, [row.tolist() for row in ragged], pd.Series([row.numpy() for row in ragged])):
            result = evaluate(Bag(), batches, em.Sparseness(), {"x": given}, layer=layer, controls=False)
            torch.testing.assert_close(result.scores["x"]["sparseness"], wanted)


@pytest.mark.parametrize(
    ("given", "data", "message"),
    [
        (MAPS[:39], (X, Y), "39 values, and the data has 40"),
        (MAPS, iter([(X[:30], Y[:30])]), "40 values, and the data has 30"),
        (MAPS[:, :5], (X, Y), "5 values per sample"),
        (shap.Explanation(EVERY_CLASS[..., 1].numpy(), np.zeros(40), X.numpy()), (X, Y), "target=1"),
        (FORMS["shap"](), (X.flip(0), Y), "another order"),
    ],
)
def test_what_does_not_fit_the_data_is_refused(given, data, message):
    with pytest.raises(ValueError, match=message):
        evaluate(MLP, data, METRICS, {"x": given})


def test_a_metric_that_explains_again_has_no_score_and_says_why():
    with pytest.warns(UserWarning, match="cannot be made again"):
        result = evaluate(MLP, (X, Y), [em.MaxSensitivity(num_draws=2), em.Sparseness()], [MAPS, "saliency"])
    counts = {key: row.num_samples for key, row in zip(result.means(), result.rows, strict=True)}
    assert [counts[x] for x in ("given/max_sensitivity", "given/sparseness", "saliency/max_sensitivity")] == [0, 40, 40]
    assert len(result.notes) == 1
    with pytest.raises(ValueError, match="cannot be made again"):
        em.MaxSensitivity(MLP, MAPS)


def test_a_frame_that_may_be_misread_is_refused():
    frame, maps = (pd.DataFrame(x.numpy()) for x in (X, MAPS))
    assert_scores_alike(maps.iloc[:, ::-1], data=(frame, Y))
    with pytest.raises(ValueError, match="another order"):
        assert_scores_alike(maps.iloc[::-1], data=(frame, Y))
    with pytest.raises(ValueError, match="'0', 'a'"):
        assert_scores_alike(maps.rename(columns={0: "a"}), data=(frame, Y))


def test_a_real_shap_explainers_values():
    linear = nn.Linear(6, 3)
    explanation = shap.Explainer(lambda x: linear(torch.tensor(x).float()).detach().numpy(), np.zeros((1, 6)))(
        X.numpy()
    )
    assert_scores_alike(explanation, linear)  # from zeros, a linear model's SHAP values are input times gradient

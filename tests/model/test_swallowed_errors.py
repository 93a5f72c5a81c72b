import logging

import pytest
import torch
from torch import nn

import explainmetrics as em


class ThroughNumPy(nn.Conv2d):
    def forward(self, x):
        return super().forward(torch.from_numpy(x.numpy())).mean((2, 3))


def test_an_error_that_we_go_on_after_is_logged_with_its_traceback(caplog):
    with caplog.at_level(logging.DEBUG, "explainmetrics"):
        em.explain(ThroughNumPy(1, 2, 3), torch.randn(2, 1, 4, 4), "occlusion")
    assert "Differentiating the model at its inputs failed" in caplog.text
    assert "x.numpy()" in caplog.text


def test_it_is_the_cause_of_the_refusal_that_follows():
    with pytest.raises(ValueError, match=r"No gradient|no layer") as caught:
        em.explain(ThroughNumPy(1, 2, 3), torch.randn(2, 1, 4, 4), "grad_cam")
    assert "Can't call numpy()" in str(caught.value.__cause__)


def test_so_is_a_rejected_search_for_embedded_columns():
    class Strict(nn.Sequential):
        def forward(self, numbers, codes):
            assert codes.all(), "0 is no code"
            return self[0](codes).sum(1) + numbers

    with pytest.raises(ValueError, match="integers have no gradient") as caught:
        em.explain(Strict(nn.Embedding(5, 3)), (torch.randn(4, 3), torch.randint(1, 5, (4, 2))))
    assert "0 is no code" in str(caught.value.__cause__)

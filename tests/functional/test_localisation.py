from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from explainmetrics import PointingGame
from explainmetrics.functional import pointing_game, relevance_mass_accuracy, relevance_rank_accuracy

every = pytest.mark.parametrize("function", [pointing_game, relevance_mass_accuracy, relevance_rank_accuracy])


@given(x=hnp.arrays(np.int8, 5, elements=st.integers(-1, 1)), region=hnp.arrays(bool, 5).filter(any))
def test_ties_count_as_the_mean_over_every_way_to_break_them(x, region):
    orders = [sorted(order, key=lambda i: -x[i]) for order in permutations(range(5))]
    for function, k in ((pointing_game, 1), (relevance_rank_accuracy, region.sum())):
        assert function(x[None], region[None]).item() == pytest.approx(np.mean([region[o[:k]].mean() for o in orders]))


@every
@pytest.mark.parametrize("value", [0.0, 2.0])
def test_a_flat_map_scores_the_share_of_the_region(function, value):
    assert function(torch.full((1, 8), value), torch.arange(8)[None] < 2) == 0.25


@every
def test_an_empty_region_is_nan(function):
    regions, mask = torch.tensor([[0, 0, 0], [0, 0, 1], [1, 0, 1]]), torch.tensor([[1, 1, 0]] * 3)
    assert function(torch.ones(3, 3), regions, mask=mask, reduction="none").isnan().tolist() == [True, True, False]


@every
def test_layouts_of_maps_and_regions(function):
    x, regions = torch.randn(6, 3, 5, 7), torch.rand(6, 5, 7) < 0.5
    expected = function((x.abs() if function is relevance_mass_accuracy else x).mean(1), regions)
    torch.testing.assert_close(function(x, regions[:, None].float()), expected)
    torch.testing.assert_close(function(x.movedim(1, -1), regions[..., None].numpy()), expected)
    with pytest.raises(ValueError, match="after channel averaging"):
        function(x, regions.transpose(1, 2))
    with pytest.raises(ValueError, match="regions > 0"):
        function(x, regions * 255)


def test_evidence_against_is_not_the_maximum_unless_asked():
    x, regions = torch.tensor([[-9.0, -1.0, 5.0]]), torch.tensor([[1, 0, 0]])
    assert (PointingGame()(x, regions), PointingGame(absolute=True)(x, regions)) == (0, 1)
    assert pointing_game(x, 1 - regions, mask=torch.tensor([[1, 1, 0]])) == 1

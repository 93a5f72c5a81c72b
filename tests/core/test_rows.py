import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.stats import rankdata

from explainmetrics.core.rows import row_ranks

few_values = st.sampled_from([-torch.inf, -1.0, -0.0, 0.0, 0.5, 3.0])


@given(values=arrays("float32", array_shapes(min_dims=2, max_dims=2, max_side=40), elements=few_values))
def test_ties_and_padding_share_their_mean_rank(values):
    assert row_ranks(torch.from_numpy(values)).tolist() == rankdata(values, axis=1).tolist()

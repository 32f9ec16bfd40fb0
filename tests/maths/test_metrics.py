import math

import numpy as np
import pytest
import torch

from perturbprop.maths.metrics import centred_gram, gram_alignment, gram_matrix, span_entropy, text_distance, twonn
from tests import oracle


def linear_cka(x, y, debiased=True):
    return gram_alignment(centred_gram(gram_matrix(x), debiased), centred_gram(gram_matrix(y), debiased))


def gaussian(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("debiased", [True, False])
def test_cka_matches_the_hsic_formula_and_ignores_rotation_scale_and_shift(debiased):
    x = gaussian(40, 24)
    y = x + gaussian(40, 24, seed=1)
    assert linear_cka(x, y, debiased) == pytest.approx(oracle.cka(x, y, debiased, drop=0), abs=1e-6)
    assert linear_cka(x, y, debiased) < 0.9
    assert linear_cka(x, 3 * x @ torch.linalg.qr(gaussian(24, 24, seed=2)).Q + 50, debiased) == pytest.approx(
        1, abs=1e-5
    )


def test_debiased_cka_is_near_zero_on_independent_data_where_biased_is_near_one():
    x, y = gaussian(50, 32, 768), gaussian(50, 32, 768, seed=1)
    assert abs(linear_cka(x, y).mean()) < 0.02
    assert linear_cka(x, y).abs().max() < 0.2
    assert linear_cka(x, y, debiased=False).min() > 0.9


@pytest.mark.parametrize("dimension", [2, 5, 8])
def test_twonn_recovers_a_known_dimension_and_survives_repeats(dimension):
    points = gaussian(1500, dimension) @ torch.linalg.qr(gaussian(64, dimension, seed=1)).Q.T + 30
    assert twonn(points) == pytest.approx(dimension, rel=0.12)
    assert twonn(points) == pytest.approx(oracle.twonn(points.double().numpy()), rel=1e-6)
    assert twonn(torch.cat([points, points[:300], points[:10]])) == pytest.approx(twonn(points), rel=1e-6)


def test_twonn_of_one_repeated_point_is_missing():
    assert math.isnan(twonn(torch.ones(20, 4)))


def test_entropy_is_one_for_uniform_spans_and_zero_for_one_key():
    uniform = torch.ones(6, 6).tril() / torch.arange(1, 7)[:, None]
    np.testing.assert_allclose(span_entropy(uniform, torch.arange(6), 1), 1, atol=1e-6)
    np.testing.assert_allclose(span_entropy(uniform, torch.tensor([1, 3, 5]), 1), 1, atol=1e-6)
    assert span_entropy(uniform, torch.tensor([0, 5]), 1) == pytest.approx(0.650022, abs=1e-5)
    np.testing.assert_allclose(span_entropy(torch.eye(6), torch.arange(6), 1), 0, atol=1e-6)


def test_text_distance():
    assert text_distance("kitten", "sitting") == pytest.approx(3 / 7)
    assert text_distance("", "") == 0

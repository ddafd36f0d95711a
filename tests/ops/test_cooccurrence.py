from importlib import import_module

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import aggnn
from aggnn.errors import InputError


@given(st.lists(st.lists(st.integers(1, 5), max_size=6), max_size=8))
def test_equals_conditional_probability(images):
    expected = torch.zeros(7, 7)
    for c in range(7):
        images_with_class = [labels for labels in images if c in labels]
        for other in range(7):
            expected[c, other] = sum(labels.count(other) > (other == c) for labels in images_with_class) / (
                len(images_with_class) or 1
            )
    torch.testing.assert_close(aggnn.cooccurrence(images, 7), expected * 7 / (expected.sum() or 1))


def test_result_is_independent_of_input_type_and_chunking(monkeypatch):
    images = [np.random.default_rng(seed).integers(1, 200, 9) for seed in range(20)]
    expected = aggnn.cooccurrence([labels.tolist() for labels in images], 200)
    monkeypatch.setattr(import_module("aggnn.data.cooccurrence"), "_MAX_PAIRS_PER_CHUNK", 50)
    assert torch.equal(aggnn.cooccurrence((labels.astype(np.uint8) for labels in images), 200), expected)
    assert torch.equal(aggnn.cooccurrence(torch.tensor(np.stack(images)), 200), expected)


@pytest.mark.parametrize(
    "images, classes, message",
    [
        ([[1], [2, 3]], 3, "image 1: label 3"),
        ([[-1]], 3, "image 0: label -1"),
        ([[1.5]], 3, "integer labels"),
        ([1, 2], 3, "flat list"),
        ([], 0, "classes must"),
        ([], 10**6, "classes must"),
    ],
)
def test_rejects_invalid_arguments(images, classes, message):
    with pytest.raises(InputError, match=message):
        aggnn.cooccurrence(images, classes)

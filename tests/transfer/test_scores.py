import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from sslbench.transfer.scores import places_of_truth


@given(st.integers(0, 1000), st.integers(2, 9))
def test_places_are_those_of_a_stable_sort(seed, classes):
    random = np.random.RandomState(seed)
    logits, labels = random.randint(3, size=(2, 30, classes)), random.randint(classes, size=30)
    expected = (np.argsort(-logits, kind="stable") == labels[:, None]).argmax(2).clip(max=5)
    found = places_of_truth(torch.tensor(logits).float(), torch.tensor(labels))
    assert found.tolist() == expected.tolist()


def test_nan_is_never_right():
    assert places_of_truth(torch.full((1, 2, 3), torch.nan), torch.arange(2)).tolist() == [[5, 5]]

"""The embedded dataset: scikit-learn's 1,797 handwritten digits."""

import numpy as np

from sslbench.data.arrays import grey_to_rgb
from sslbench.data.dataset import ArrayImages, Dataset, Split
from sslbench.data.splitting import stratified_split

_WHITE = 16


def read_digits() -> Dataset:
    from sklearn.datasets import load_digits  # Slow to import, and no other dataset needs it.

    digits = load_digits()
    pixels = grey_to_rgb(np.rint(digits.images * (255 / _WHITE)).astype(np.uint8))
    whole = Split(ArrayImages(pixels), digits.target.astype(np.int64))
    return Dataset("digits", stratified_split(whole), tuple("0123456789"), is_named=True)

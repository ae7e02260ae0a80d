"""The named datasets whose pixels come packed in a few files, or with scikit-learn."""

import bz2
import gzip
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sslbench.data.dataset import ArrayImages, Dataset, Split
from sslbench.data.readers.arrays import grey_to_rgb
from sslbench.data.readers.layouts import Contents, class_numbers, reading
from sslbench.data.readers.pickles import read_pickle
from sslbench.data.splitting import stratified_split

_DIGITS = tuple("0123456789")
_GARMENTS = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
    "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip
_STL_CLASSES = (
    "airplane", "bird", "car", "cat", "deer", "dog", "horse", "monkey", "ship", "truck"
)  # fmt: skip
_WHITE = 16


def read_cifar10(root: Path) -> Contents:
    files = {"train": sorted(root.glob("data_batch_[1-5]")), "test": [root / "test_batch"]}
    return _cifar(files, "labels", _cifar_classes(root / "batches.meta", "label_names", 10))


def read_cifar100(root: Path) -> Contents:
    files = {"train": [root / "train"], "test": [root / "test"]}
    return _cifar(files, "fine_labels", _cifar_classes(root / "meta", "fine_label_names", 100))


def read_stl10(root: Path) -> Contents:
    splits = {}
    for split in ("train", "test"):
        with reading(root / f"{split}_X.bin") as file:
            # Stored as (N, colour, column, row).
            stored = np.fromfile(file, np.uint8).reshape(-1, 3, 96, 96)
        with reading(root / f"{split}_y.bin") as file:
            labels = class_numbers(np.fromfile(file, np.uint8), len(_STL_CLASSES), first=1)
            splits[split] = _split(stored.transpose(0, 3, 2, 1), labels)
    return Contents(splits, _STL_CLASSES)


def read_mnist(root: Path, classes: Sequence[str] = _DIGITS) -> Contents:
    splits = {}
    for split, stem in {"train": "train", "test": "t10k"}.items():
        with reading(_plain_or_gzip(root / f"{stem}-images-idx3-ubyte")) as file:
            pixels = grey_to_rgb(_read_idx(file, dimensions=3))
        with reading(_plain_or_gzip(root / f"{stem}-labels-idx1-ubyte")) as file:
            labels = class_numbers(_read_idx(file, dimensions=1), len(classes))
            splits[split] = _split(pixels, labels)
    return Contents(splits, classes)


def read_fashion_mnist(root: Path) -> Contents:
    return read_mnist(root, _GARMENTS)


def read_usps(root: Path) -> Contents:
    from sklearn.datasets import load_svmlight_file  # Slow to import.

    splits = {}
    for split, name in {"train": "usps.bz2", "test": "usps.t.bz2"}.items():
        with reading(root / name) as path, bz2.open(path) as file:
            rows, labels = load_svmlight_file(
                file, n_features=16 * 16, dtype=np.float32, zero_based=False
            )
            # Truncated, not rounded, as torchvision does it.
            grey = ((rows.toarray() + 1) / 2 * 255).astype(np.uint8).reshape(-1, 16, 16)
            splits[split] = _split(grey_to_rgb(grey), class_numbers(labels, 10, first=1))
    return Contents(splits, _DIGITS)


def _split(pixels: NDArray[np.uint8], labels: NDArray[np.int64]) -> Split:
    if len(pixels) != len(labels) or not len(labels):
        raise ValueError(f"it has {len(labels):,} labels for {len(pixels):,} images")
    return Split(ArrayImages(pixels), labels)


def _cifar_classes(meta: Path, key: str, count: int) -> list[str]:
    if not meta.exists():
        return [str(number) for number in range(count)]
    with reading(meta):
        return [name.decode() if type(name) is bytes else name for name in read_pickle(meta)[key]]


def _cifar(files: dict[str, list[Path]], key: str, classes: list[str]) -> Contents:
    splits = {}
    for split, batches in files.items():
        pixels, labels = [], []
        for file in batches:
            with reading(file):
                batch = read_pickle(file)
                labels.append(class_numbers(batch[key], len(classes)))
                planes = np.asarray(batch["data"], np.uint8).reshape(len(labels[-1]), 3, 32, 32)
                pixels.append(np.stack(list(planes.swapaxes(0, 1)), axis=-1))
        splits[split] = Split(ArrayImages(np.concatenate(pixels)), np.concatenate(labels))
    return Contents(splits, classes)


def _plain_or_gzip(path: Path) -> Path:
    return path if path.exists() else path.with_suffix(".gz")


def _read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if content[:4] != bytes([0, 0, 8, dimensions]):
        raise ValueError(f"it is no IDX file of bytes in {dimensions} dimensions")
    shape = np.frombuffer(content, ">u4", dimensions, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def read_digits() -> Dataset:
    from sklearn.datasets import load_digits  # Slow to import, and no other dataset needs it.

    digits = load_digits()
    pixels = grey_to_rgb(np.rint(digits.images * (255 / _WHITE)).astype(np.uint8))
    whole = Split(ArrayImages(pixels), digits.target.astype(np.int64))
    return Dataset("digits", stratified_split(whole), tuple("0123456789"), is_named=True)

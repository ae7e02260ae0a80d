"""Images that stay in their files until they are asked for."""

import hashlib
from pathlib import Path

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image

from sslbench.console import warn
from sslbench.data.dataset import Images
from sslbench.data.decoding import Decoding, UnreadableImage, decode, unreadable
from sslbench.data.listing import normalised
from sslbench.data.memo import remembered
from sslbench.data.paths import PathList
from sslbench.errors import UsageError, some_of

_MOST_NAMED = 5


class FileImages(Images):
    """One image in each file of ``paths``."""

    def __init__(self, paths: PathList, decoding: Decoding = Decoding.AS_VIEWED) -> None:
        self.paths = paths
        self.decoding = decoding

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, index: int) -> Image.Image:
        return decode(self.paths[index], self.decoding)

    def name(self, index: int) -> str:
        return normalised(self.paths.name(index))

    def select(self, indices: NDArray[np.int64]) -> "FileImages":
        return FileImages(self.paths[np.asarray(indices)], self.decoding)

    def digest(self) -> str:
        hashes = remembered("sha256", self.paths, _hash_file, 32, "Fingerprinting images")
        return hashlib.sha256(self.decoding.value.encode() + hashes.tobytes()).hexdigest()

    def readable(self) -> NDArray[np.int64]:
        """The indices of the images that decode. The others are named in a warning."""
        topic = f"decodes {self.decoding.value} {PIL.__version__}"
        decodes = remembered(topic, self.paths, self._decodes, 1, "Checking images")[:, 0] == 1
        # A failure is never taken from memory: it may have been the disk's or the network's.
        decodes[~decodes] = [
            self._decodes(p) == b"\1" for p in self.paths[np.flatnonzero(~decodes)]
        ]
        corrupt = np.flatnonzero(~decodes)
        if not decodes.any():
            raise UsageError(
                f"None of the {len(self):,} images can be read, {self.paths[0]} for one. "
                "Check the files."
            )
        if len(corrupt):
            names = some_of(map(self.name, corrupt.tolist()), _MOST_NAMED)
            warn(f"Skipped {len(corrupt):,} of {len(self):,} images as unreadable: {names}")
        return np.flatnonzero(decodes)

    def _decodes(self, path: Path) -> bytes:
        try:
            decode(path, self.decoding)
        except UnreadableImage:
            return b"\0"
        return b"\1"


def _hash_file(path: Path) -> bytes:
    digest = hashlib.sha256()
    try:
        with path.open("rb", buffering=0) as file:
            if not (block := file.read(1 << 16)):
                raise unreadable(path, "the file is empty")
            while block:
                digest.update(block)
                block = file.read(1 << 18)
    except OSError as error:
        raise unreadable(path, str(error.strerror)) from error
    return digest.digest()

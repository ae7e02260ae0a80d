"""Images that stay in their files until they are asked for."""

import hashlib
from pathlib import Path
from typing import Literal

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image

from sslbench.data.dataset import Images
from sslbench.data.decoding import Decoding, UnreadableImage, decode, unreadable
from sslbench.data.fingerprints import cached_per_file
from sslbench.data.listing import PathList, normalised
from sslbench.runtime.errors import UsageError, some_of
from sslbench.runtime.log import logger

_MOST_NAMED = 5


class FileImages(Images):
    """One image in each file of ``paths``.

    Once they have been hashed, a file that has changed is refused, since what is made of it would
    be stored under the hash of its old content.
    """

    def __init__(self, paths: PathList, decoding: Decoding = Decoding.AS_VIEWED) -> None:
        self.paths = paths
        self.decoding = decoding
        self._hashes: NDArray[np.uint8] | None = None

    @property
    def exif(self) -> Literal["applied", "ignored"]:
        return "applied" if self.decoding is Decoding.AS_VIEWED else "ignored"

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, index: int) -> Image.Image:
        sha256 = None if self._hashes is None else self._hashes[index].tobytes()
        return decode(self.paths[index], self.decoding, sha256)

    def name(self, index: int) -> str:
        return normalised(self.paths.name(index))

    def select(self, indices: NDArray[np.int64]) -> "FileImages":
        chosen = FileImages(self.paths[np.asarray(indices)], self.decoding)
        chosen._hashes = None if self._hashes is None else self._hashes[indices]
        return chosen

    def digest(self) -> str:
        return hashlib.sha256(self.decoding.value.encode() + self.hashes().tobytes()).hexdigest()

    def hashes(self) -> NDArray[np.uint8]:
        if self._hashes is None:
            self._hashes = cached_per_file(
                "sha256", self.paths, _hash_file, 32, "Fingerprinting images"
            )
        return self._hashes

    def readable(self) -> NDArray[np.int64]:
        """The indices of the images that decode. The others are named in a warning."""
        topic = f"decodes {self.decoding.value} {PIL.__version__}"
        decodes = cached_per_file(topic, self.paths, self._decodes, 1, "Checking images")[:, 0] == 1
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
            logger.warning(
                f"Skipped {len(corrupt):,} of {len(self):,} images as unreadable: {names}"
            )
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

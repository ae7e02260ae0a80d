"""Features for requests: from the cache, or extracted by all processes and then cached."""

import shutil
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import mkdtemp

import torch
from torch.utils.data import DataLoader

from sslbench import distributed
from sslbench.console import notice, progress
from sslbench.data.dataset import ArrayImages
from sslbench.data.loader import MOST_WORKERS
from sslbench.encoders.cache import FeatureFile, Features, content_key, exclusive
from sslbench.encoders.encoder import Encoder
from sslbench.encoders.inference import Embedder, ExtractionSettings
from sslbench.encoders.requests import Chunk, Chunks, Request
from sslbench.errors import UsageError
from sslbench.locations import cache_root
from sslbench.lockstep import on_all, on_first

_VERSION = 1
"""Raised whenever decoding, a view or an edit would give other pixels."""


class Extractor:
    """Extracts one encoder's features, each distinct request once.

    Attributes:
        key: identifies all about the encoder that decides its features. None if its weights are
            unknown; its features then last only as long as this object.
        is_quiet: show only a progress bar, for an extraction that recurs in every epoch.
    """

    def __init__(
        self, encoder: Encoder, device: torch.device, settings: ExtractionSettings | None = None
    ) -> None:
        settings = settings or ExtractionSettings()
        self.encoder = encoder
        self.device = device
        self.is_quiet = False
        self.conditions = encoder.conditions | {
            "mean": list(encoder.mean),
            "std": list(encoder.std),
            "input_size": encoder.input_size,
            "precision": settings.precision,
        }
        sha256 = encoder.model.sha256
        self.key = content_key(_VERSION, sha256, self.conditions) if sha256 else None
        self._folder = cache_root() / "features" if sha256 else Path(mkdtemp(prefix="sslbench-"))
        if not sha256:
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._embed = Embedder(encoder, device, settings)

    def extract(self, requests: Sequence[Request], label: str = "images") -> list[Features]:
        """(N, D) features for each request, mapped from disk.

        Under ``torchrun`` every process must call this, and only the first gets the features.
        """
        requests = [replace(r, view=r.view.at_size(self.encoder.input_size)) for r in requests]
        stored: list[Request] = []
        files: list[FeatureFile] = []

        def plan() -> list[tuple[int, bool, int]]:
            """Which request, whether of its whole split, and from which row, for each gap."""
            stored.extend(self._covering(request, requests) for request in requests)
            files.extend(map(self._file, stored))
            gaps = {f.path: i for i, f in enumerate(files) if f.rows_done() < f.rows}
            for path in sorted(gaps):  # One order for all, so that no two wait for each other.
                locks.enter_context(exclusive(path))
            starts = {i: files[i].rows_done() for i in gaps.values()}
            return [(i, stored[i].rows is None, n) for i, n in starts.items() if n < files[i].rows]

        with ExitStack() as locks:
            todo = {}
            for index, is_whole, done in on_first(plan):
                request = replace(requests[index], rows=None) if is_whole else requests[index]
                todo[index] = replace(request, rows=request.indices[done:])
            splits = [request.split for request in requests]
            in_order = sorted(todo, key=lambda index: splits.index(splits[index]))
            for _, group in groupby(in_order, splits.__getitem__):
                indices = list(group)
                targets = [files[index] for index in indices if files]
                self._extract_split([todo[index] for index in indices], targets, label)
        return [
            file.read() if kept.rows is request.rows else file.read()[request.indices]
            for request, kept, file in zip(requests, stored, files, strict=False)
        ]

    def _file(self, request: Request) -> FeatureFile:
        view = repr(request.view), request.crop, request.edit_seed
        name = content_key(self.key, request.split.fingerprint, request.indices, view)
        return FeatureFile(self._folder / f"{name}.npy", len(request.indices))

    def _covering(self, request: Request, requests: Sequence[Request]) -> Request:
        """The request for the whole split instead, where that is wanted too or already there."""
        if request.rows is None:
            return request
        whole = replace(request, rows=None)
        file = self._file(whole)
        is_wanted = any(self._file(other).path == file.path for other in requests)
        return whole if is_wanted or file.rows_done() == file.rows else request

    def _extract_split(self, requests: list[Request], files: list[FeatureFile], label: str) -> None:
        """Deal chunks out to the processes in turn. The first process writes them in order."""
        is_small = self.encoder.input_size is not None
        on_cpu = self.device.type == "cpu"
        chunks = Chunks(requests, 256 if is_small else 24 if on_cpu else 64)
        count, processes = len(chunks.indices), distributed.world_size()
        if not self.is_quiet:
            notice(f"Extracting {self.encoder.model.name} on {label}: {count:,} images")
        is_light = is_small and isinstance(chunks.images, ArrayImages)
        mine = range(distributed.rank(), len(chunks), processes)
        workers = 0 if is_light else min(_worker_count(on_cpu), len(mine) // 4)
        features = self._features(chunks, mine, workers)
        with progress() as bar:
            task = bar.add_task(label, total=count)
            for first in range(0, len(chunks), processes):
                parts = distributed.gather_to_first(on_all(lambda: next(features, {})))
                on_all(partial(_append, files, parts))
                bar.update(task, completed=min(count, (first + processes) * chunks.size))

    def _features(self, chunks: Chunks, mine: range, workers: int) -> Iterator[dict[int, Features]]:
        """For each of this process's chunks, the features by request."""
        loader: DataLoader[Chunk | UsageError] = DataLoader(
            chunks,
            batch_size=None,
            sampler=mine,
            num_workers=workers,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # Or the loader would draw from the caller's stream.
        )
        for chunk in loader:
            if isinstance(chunk, UsageError):
                raise chunk
            yield {
                index: torch.cat([self._embed(run, request.view) for run in runs]).numpy()
                for index, (request, runs) in enumerate(zip(chunks.requests, chunk, strict=True))
                if runs
            }


def _append(files: list[FeatureFile], parts: list[dict[int, Features]]) -> None:
    for part in parts:
        for index, features in part.items():
            files[index].append(features)


def _worker_count(on_cpu: bool) -> int:
    """Processes that decode. On a CPU they would take cores from the network, so they are few."""
    share = distributed.cores_per_process()
    return min(MOST_WORKERS, share // 4 if on_cpu else share)

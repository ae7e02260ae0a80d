"""Running one encoder through the jobs of each dataset."""

import copy
import shutil
import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sslbench.clustering.kmeans import sample_rows
from sslbench.code_hash import code_hash
from sslbench.encoders.cache import content_key, exclusive
from sslbench.encoders.extraction import Extractor
from sslbench.encoders.inference import exact_float32
from sslbench.encoders.requests import Request
from sslbench.errors import UsageError
from sslbench.evaluation.benchmark import Arrays, Context, ImageBenchmark
from sslbench.evaluation.feature_files import save_features
from sslbench.evaluation.jobs import Job, is_skip
from sslbench.evaluation.ledger import Ledger
from sslbench.evaluation.uncertainty import Resampler
from sslbench.files import make_folder, write_text
from sslbench.locations import cache_root
from sslbench.lockstep import first_then_others, on_all, on_first
from sslbench.reporting.schema import Score

_SAMPLE = 64


def score_arrays(
    job: Job, arrays: Arrays, device: torch.device, conditions: dict[str, Any]
) -> Score:
    context = Context(device, Resampler(job.fingerprint), job.dataset)
    with exact_float32():
        return job.finished(job.benchmark.score(arrays, context), conditions, arrays)


class Runner:
    """Scores one encoder. Under ``torchrun`` every process makes the same calls.

    Args:
        only_dataset: there is no other dataset to go on with, so a fault in it ends the run.
    """

    def __init__(self, extractor: Extractor, ledger: Ledger, only_dataset: bool) -> None:
        self.extractor = extractor
        self.ledger = ledger
        self._only_dataset = only_dataset

    def run(self, jobs: Sequence[Job], features_file: Path | None = None) -> None:
        """Do jobs of one dataset, with one pass over its images for all that score features."""
        ready = [job for job in jobs if job.obstacle is None]
        try:
            first_then_others(lambda: [job.fingerprint for job in ready])
            known = on_first(lambda: [self._recall(job) for job in ready])
            scores = dict(zip(ready, known, strict=True))
            arrays = self._extract(
                [
                    job
                    for job in ready
                    if not isinstance(job.benchmark, ImageBenchmark)
                    and (features_file or not scores[job])
                ]
            )
        except Exception as error:
            for job in jobs:
                self._record_obstacle(job, job.obstacle or error)
            return
        if features_file and arrays:
            by_name = {job.name: found for job, found in arrays.items()}
            on_first(partial(save_features, features_file, by_name))
        for job in jobs:
            if job.obstacle:
                self.ledger.add_unfinished(job, job.obstacle)
                continue
            try:
                score = scores[job] or self._compute(job, arrays.get(job, {}))
            except Exception as error:
                self._record_obstacle(job, error)
            else:
                self.ledger.add(score)

    def _record_obstacle(self, job: Job, error: Exception) -> None:
        is_own = job.dataset is not None and not job.dataset.is_named
        if isinstance(error, UsageError) and not is_skip(error) and (is_own or self._only_dataset):
            raise error
        self.ledger.add_unfinished(job, error)

    def _extract(self, jobs: Sequence[Job]) -> dict[Job, Arrays]:
        """What each job scores. Only the first process gets the features."""
        if not jobs:
            return {}
        wanted = [(job, name, request) for job in jobs for name, request in job.requests.items()]
        features = self.extractor.extract([request for *_, request in wanted], jobs[0].dataset_name)
        arrays = {job: dict(job.annotations) for job in jobs}
        for (job, name, request), rows in zip(wanted, features, strict=False):
            arrays[job][f"{name}_features"] = rows
            if request.split.labels is not None:
                arrays[job][f"{name}_labels"] = request.split.labels[request.indices]
        return dict(arrays)

    def _compute(self, job: Job, arrays: Arrays) -> Score:
        if isinstance(job.benchmark, ImageBenchmark):
            return self._train(job, job.benchmark)
        device, conditions = self.extractor.device, self.extractor.conditions
        return on_first(lambda: self._remember(job, score_arrays(job, arrays, device, conditions)))

    def _train(self, job: Job, benchmark: ImageBenchmark) -> Score:
        assert job.dataset is not None
        dataset, extractor = job.dataset, self.extractor
        context = Context(extractor.device, Resampler(job.fingerprint), dataset)
        conditions = {k: v for k, v in extractor.conditions.items() if k != "precision"}
        key = self._key(job) or on_first(lambda: uuid.uuid4().hex)
        folder = cache_root() / "training" / key

        def claim() -> Score | None:
            lock.enter_context(exclusive(folder))
            return self._recall(job) or make_folder(folder)  # type: ignore[func-returns-value]

        with ExitStack() as lock:
            if done_meanwhile := on_first(claim):
                return done_meanwhile
            if extractor.key is None:  # Nothing could resume from it.
                lock.callback(shutil.rmtree, folder, ignore_errors=True)
            encoder = copy.deepcopy(extractor.encoder).cpu()
            outcome = on_all(lambda: benchmark.run(encoder, dataset, context, folder))
            sample = self._sample(job)
            score = on_first(lambda: self._remember(job, job.finished(outcome, conditions, sample)))
            shutil.rmtree(folder, ignore_errors=True)
        return score

    def _sample(self, job: Job) -> Arrays:
        """Features of a few of the job's images, which show whether the encoder has collapsed."""
        if not job.requests:
            return {}
        request = list(job.requests.values())[-1]
        rows = request.indices[sample_rows(len(request.indices), _SAMPLE, seed=0)]
        found = self.extractor.extract([replace(request, rows=rows)], job.dataset_name)
        return {"features": found[0]} if found else {}

    def work_left(self, jobs: Sequence[Job], saves_features: bool) -> tuple[int, float, list[str]]:
        """Images for the encoder, one process's seconds for them, and benchmarks that won't say."""
        ready = [job for job in jobs if job.obstacle is None]
        left = [job for job in ready if not self._recall(job)]
        loads, unknown = [], []
        for job in left:
            if isinstance(job.benchmark, ImageBenchmark):
                assert job.dataset is not None
                if passes := job.benchmark.passes(job.dataset):
                    loads.append((next(iter(job.requests.values())), passes))
                else:
                    unknown.append(job.name)
        wanted = [
            request
            for job in (ready if saves_features else left)
            if not isinstance(job.benchmark, ImageBenchmark)
            for request in job.requests.values()
        ]
        loads += [(request, len(request.indices)) for request in self.extractor.missing(wanted)]
        by_view: dict[object, list[tuple[Request, int]]] = defaultdict(list)
        for request, images in loads:
            by_view[request.view].append((request, images))
        seconds = 0.0
        for alike in by_view.values():
            images = sum(count for _, count in alike)
            seconds += images * self.extractor.seconds_per_image(alike[0][0], images)
        return sum(images for _, images in loads), seconds, unknown

    def _key(self, job: Job) -> str | None:
        """Identifies all that decides a score. None for a module whose weights are unknown."""
        if self.extractor.key is None:
            return None
        kind = type(job.benchmark)
        code = job.name, kind.version, [code_hash(k, with_sslbench=True) for k in (kind, Runner)]
        data = job.unfinished(UsageError()).model_dump(), job.fingerprint
        settings = job.benchmark.config.model_dump(mode="json")
        return content_key(self.extractor.key, self.extractor.device.type, code, data, settings)

    def _memo(self, job: Job) -> Path | None:
        """Where the score is kept. A third party's may rest on code that no key covers."""
        is_built_in = type(job.benchmark).__module__.startswith("sslbench.benchmarks.")
        if (is_built_in or isinstance(job.benchmark, ImageBenchmark)) and (key := self._key(job)):
            return cache_root() / "scores" / f"{key}.json"
        return None

    def _recall(self, job: Job) -> Score | None:
        if memo := self._memo(job):
            with suppress(OSError, ValueError):
                return Score.model_validate_json(memo.read_bytes())
        return None

    def _remember(self, job: Job, score: Score) -> Score:
        if memo := self._memo(job):
            with suppress(OSError, UsageError):  # It only saves time.
                write_text(memo, score.model_dump_json())
        return score

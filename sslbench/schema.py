"""Result files: one model and its scores, read with care and added to without losing any."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator

from sslbench.runtime.errors import UsageError
from sslbench.runtime.files import make_folder, read_bytes, write_text

SCHEMA = 1
RESAMPLES = 200
COLLAPSED_SHARE = 0.9
"""Training has collapsed when one prototype takes more than this share of the images."""
USED_LABELS = "trained with labels"

# Bounded, so that no variance or axis overflows.
Number = Annotated[float, Field(gt=-1e100, lt=1e100)]
_LARGEST_FILE = 64 * 2**20
_MEND = "Mend the file, or delete it and evaluate again."
# JSON strings hold no raw newline, so this cannot match inside one.
_NUMBER_LIST = re.compile(r"\[\n[-+\d.e,\s]+\]")


def _later(default: Any) -> Any:
    """A field that is written only where it applies, so that rewriting a file adds nothing."""
    return Field(default=default, exclude_if=lambda value: value == default)


class _Record(BaseModel):
    # Unknown fields are kept, so adding to a file never drops what a user or a later release wrote.
    model_config = ConfigDict(
        extra="allow", allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_respelt_keys(cls, content: Any) -> Any:
        """As an unknown field, "Status" would be kept, and silently not read."""
        for key in content if isinstance(content, dict) else ():
            if (name := key.strip().lower()) != key and name in {"schema", *cls.model_fields}:
                raise ValueError(f'the key "{key}" must be written "{name}"')
        return content


class Metric(_Record):
    """One number and its uncertainty.

    Attributes:
        unit: any word, or none. ``%`` is 0 to 100.
        better: which way is better. By default a percentage is better when higher, and any other
            number is not ranked.
        low, high: a 95% interval, or None.
        resamples: the metric on resamplings of the test items, drawn from a seed that the
            fingerprint fixes, so that two models' lists are paired. The spread of their
            differences is the standard error of the difference, the score's own randomness
            included.
        runs: the value in each fit or draw, for a score that is the mean of several.
    """

    value: Number
    unit: str = "%"
    better: Literal["higher", "lower"] | None = _later(None)
    low: Number | None = None
    high: Number | None = None
    resamples: list[Number] | None = None
    runs: list[Number] | None = None

    @model_validator(mode="after")
    def _check_interval(self) -> Self:
        if (self.low is None) != (self.high is None) or (self.low or 0) > (self.high or 0):
            raise ValueError('"low" and "high" must both be null, or be in that order')
        return self

    @property
    def direction(self) -> Literal[1, 0, -1]:
        """1 if higher is better, -1 if lower is, and 0 if neither."""
        if self.better is None:
            return 1 if self.unit == "%" else 0
        return 1 if self.better == "higher" else -1


class Score(_Record):
    """One benchmark on one dataset.

    Attributes:
        settings: the protocol's choices. With ``version`` and ``fingerprint`` they decide what may
            be ranked together.
        conditions: what varies by model or machine: normalisation, input size, precision, engine.
        coverage: ``complete`` or ``subset`` for a named dataset, ``custom`` for a user's own data.
        mean_of: for a mean over other scores of the file, their datasets.
        partial_splits: for a subset, each split's number of images and the official one.
        copied_images: how many test images are, byte for byte, also training images.
        collapsed: the encoder gave nearly every image the same feature.
        exif: whether image files were turned upright. None where there are no files.
        traceback: where a benchmark crashed.
        headline: the metrics that a table shows by default.
        notes: what was left out or changed to suit the data, as sentences.
        environment: where it was computed, once that is no longer the file's ``environment``.
    """

    benchmark: str
    version: int
    dataset: str
    fingerprint: str | None = None
    settings: dict[str, JsonValue] = {}
    status: Literal["ok", "skipped", "failed"] = "ok"
    reason: str | None = None
    metrics: dict[str, Metric] = {}
    headline: list[str] = []
    coverage: Literal["complete", "subset", "custom"] = "custom"
    conditions: dict[str, JsonValue] = {}
    skipped_images: int = 0
    mean_of: list[str] = _later([])
    partial_splits: dict[str, tuple[int, int]] = _later({})
    copied_images: int = _later(0)
    collapsed: bool = _later(False)
    exif: Literal["applied", "ignored"] | None = _later(None)
    traceback: list[str] | None = _later(None)
    notes: list[str] = []
    environment: dict[str, JsonValue] | None = None

    @model_validator(mode="after")
    def _check_finished(self) -> Self:
        if self.status == "ok" and not self.metrics:
            raise ValueError('a score whose status is "ok" must have "metrics"')
        return self

    @property
    def is_mean(self) -> bool:
        """Files from before ``mean_of`` tell it by the name of the dataset."""
        return bool(self.mean_of) or (
            self.coverage != "custom" and self.dataset.startswith("mean_of_")
        )

    @property
    def warnings(self) -> list[str]:
        """Why the score may not mean what it seems to, as sentences."""
        warnings = []
        if self.collapsed:
            warnings.append(
                "The features have collapsed: nearly every image has the same one. Such a score "
                "says nothing, and is not ranked."
            )
        if count := self.copied_images:
            copies = "image is an exact copy" if count == 1 else "images are exact copies"
            warnings.append(f"{count:,} test {copies} of training images, which inflates scores.")
        return warnings


class Budget(_Record):
    """What a training run spent.

    Attributes:
        images: how many it saw, counting each once in every epoch.
        views: of each image, as in ``2x224+6x96``.
        seconds: in training steps, without each epoch's probe and save.
    """

    epochs: Number | None = None
    images: int | None = None
    views: str | None = None
    seconds: Number | None = None
    device: str | None = None
    processes: int | None = None


class Model(_Record):
    """What was evaluated.

    Attributes:
        sha256: identifies the weights. Where it is None, ``source`` does.
        layer: the layers that gave the features, where they were chosen, with commas between.
        assumed: the ``encoder`` settings that its file did not reveal, as they were taken.
        source: the file's name or the model's address, never a path of one machine.
        release: the official release's name, when the weights were asked for by it.
        caveat: what every table must say of this model, such as that its method was re-implemented.
        group: for a checkpoint made here, a label shared by runs that differ only in seed.
        step: for a checkpoint made here, its training step. Runs are grouped only at one step.
        code: for a method that is not built in, a hash of its code. Runs with another are apart.
        init: the weights from which its training started, if those were not random.
        local_views: for a release, the number of local crops that its file says it was trained on.
        history: for a checkpoint made here, one record per epoch, as in ``metrics.jsonl``.
    """

    name: str = Field(min_length=1)
    sha256: str | None = None
    arch: str | None = None
    branch: str | None = None
    pooling: str | None = None
    layer: str | None = _later(None)
    assumed: dict[str, JsonValue] = _later({})
    source: str | None = None
    release: str | None = None
    caveat: str | None = None
    group: str | None = None
    seed: int | None = None
    step: int | None = None
    code: str | None = _later(None)
    init: str | None = _later(None)
    budget: Budget | None = _later(None)
    local_views: int | None = _later(None)
    history: list[dict[str, Number | None]] | None = None

    @property
    def used_labels(self) -> bool:
        """Whether it is known to have had labels. Its caveat says so, in an export too."""
        return USED_LABELS in (self.caveat or "").split(", and ")

    @property
    def has_collapsed(self) -> bool:
        """Whether its training ended with nearly all images on one prototype."""
        return ((self.history or [{}])[-1].get("largest_prototype_share") or 0) > COLLAPSED_SHARE


class Result(_Record):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    model: Model
    environment: dict[str, JsonValue] = {}
    scores: list[Score] = []


def number(value: float, unit: str = "%", sign: str = "") -> str:
    """A score as tables print it: with one decimal, or with more where that would hide it."""
    if unit != "%" and value == round(value):
        return f"{value:{sign}z.0f}"
    if 1e-9 < abs(value) < (0.05 if unit == "%" else 10):
        return f"{value:{sign}.{2 if unit == '%' else 3}g}"
    return f"{value:{sign}z.1f}"


def read_result(path: str | Path) -> Result:
    """The result in a file, or a UsageError that names the file and what is wrong with it."""
    path = Path(path)
    content = _read_json(path)
    _check_kind(path, content)
    try:
        return Result.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        place = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"])
        reason = problem["msg"].removeprefix("Value error, ")
        raise UsageError(
            f"{path} is damaged at {place[1:] or 'its top'}: {reason}. {_MEND}"
        ) from error


def _check_kind(path: Path, content: Any) -> None:
    if not isinstance(content, dict):
        is_list = isinstance(content, list)
        raise _foreign(path, "it is a list, as compare writes" if is_list else "it is one value")
    # A key in the wrong case is left for the validation to name.
    fields = {key.strip().lower(): value for key, value in content.items()}
    schema = fields.get("schema", 0)
    if type(schema) not in (int, float) or not schema >= 1:
        is_quoted = isinstance(schema, str) and schema.isdigit()
        raise _foreign(
            path, 'its "schema" is in quotes' if is_quoted else 'it has no "schema" number'
        )
    if schema > SCHEMA:
        raise UsageError(
            f"{path} has schema {schema}, and this sslbench reads up to {SCHEMA}. Upgrade sslbench."
        )
    for key in ("model", "scores"):
        if key not in fields:
            raise _foreign(path, f'it has no "{key}"')


def _read_json(path: Path) -> Any:
    if path.suffix.lower() in (".pth", ".pt", ".ckpt", ".safetensors", ".npz"):
        raise _foreign(path, "it holds weights or features")
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise _foreign(path, "it is a spreadsheet, and results are JSON")
    if path.is_file() and path.stat().st_size > _LARGEST_FILE:
        raise _foreign(path, f"it is larger than {_LARGEST_FILE // 2**20} MiB")
    content = read_bytes(path)
    if not content.strip():
        raise _foreign(path, "it is empty")
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        raise UsageError(
            f"{path}, line {error.lineno}: not valid JSON ({reason}). {_MEND}"
        ) from error
    except KeyError as error:
        raise UsageError(f"{path} has the key {error} twice in one object. {_MEND}") from error
    except (RecursionError, ValueError) as error:
        raise _foreign(path, "its JSON is too deep or holds too long a number") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return content


def _foreign(path: Path, cause: str) -> UsageError:
    return UsageError(f"{path} is no result file: {cause}. `sslbench evaluate` writes them.")


def check_same_model(path: Path, model: Model) -> None:
    """Refuse a result file that exists and is unreadable, or belongs to other weights."""
    _read_or_start(path, model)


def _read_or_start(path: Path, model: Model) -> Result:
    if not path.exists():
        return Result(model=model)
    result = read_result(path)
    if (result.model.sha256 or result.model.source) != (model.sha256 or model.source):
        raise UsageError(
            f"{path} holds the scores of other weights, named '{result.model.name}'. "
            "Give these a file of their own with --name or --out."
        )
    return result


def add_score(path: Path, model: Model, environment: Mapping[str, JsonValue], score: Score) -> None:
    """Put one score in a model's file. Several processes may do so at once."""
    from filelock import FileLock  # It imports asyncio, which `compare` need not wait for.

    make_folder(path.parent)
    with FileLock(path.with_name(f".{path.name}.lock")):
        result = _read_or_start(path, model)
        result.model = result.model.model_copy(update={k: v for k, v in model if v is not None})
        if result.environment != environment:
            for earlier in result.scores:
                earlier.environment = earlier.environment or result.environment
            result.environment = dict(environment)
        result.scores = _with_score(result.scores, score)
        write_text(path, _as_json(result))


def _with_score(scores: list[Score], new: Score) -> list[Score]:
    replaced = [i for i, old in enumerate(scores) if _is_same_attempt(old, new)]
    if new.status != "ok" and any(scores[i].status == "ok" for i in replaced):
        return scores
    kept = [old for i, old in enumerate(scores) if i not in replaced]
    kept.insert(replaced[0] if replaced else len(kept), new)
    return kept


def _is_same_attempt(a: Score, b: Score) -> bool:
    if (a.benchmark, a.dataset) != (b.benchmark, b.dataset):
        return False
    # One that stopped before it saw the data stands for any protocol on that dataset.
    if any(score.status != "ok" and score.fingerprint is None for score in (a, b)):
        return True
    return (a.version, a.fingerprint, a.settings) == (b.version, b.fingerprint, b.settings)


def _as_json(result: Result) -> str:
    """Indented, with each list of numbers on one line."""
    text = json.dumps(result.model_dump(mode="json"), indent=2, allow_nan=False)
    return _NUMBER_LIST.sub(lambda match: "".join(match[0].split()), text) + "\n"

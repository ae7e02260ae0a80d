"""The result file: one model and its scores."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

SCHEMA = 1
RESAMPLES = 200

# Bounded, so that no variance or axis overflows.
Number = Annotated[float, Field(gt=-1e100, lt=1e100)]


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
        unit: ``%`` marks a score that is better when higher. Only those are ranked and averaged.
        low, high: a 95% interval, or None.
        resamples: the metric on resamplings of the test items, drawn from a seed that the
            fingerprint fixes, so that two models' lists are paired. The spread of their
            differences is the standard error of the difference, the score's own randomness
            included.
        runs: the value in each fit or draw, for a score that is the mean of several.
    """

    value: Number
    unit: str = "%"
    low: Number | None = None
    high: Number | None = None
    resamples: list[Number] | None = None
    runs: list[Number] | None = None

    @model_validator(mode="after")
    def _check_interval(self) -> Self:
        if (self.low is None) != (self.high is None) or (self.low or 0) > (self.high or 0):
            raise ValueError('"low" and "high" must both be null, or be in that order')
        return self


class Score(_Record):
    """One benchmark on one dataset.

    Attributes:
        settings: the protocol's choices. With ``version`` and ``fingerprint`` they decide what may
            be ranked together.
        conditions: what varies by model or machine: normalisation, input size, precision, engine.
        coverage: ``complete`` or ``subset`` for a named dataset, ``custom`` for a user's own data.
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
    notes: list[str] = []
    environment: dict[str, JsonValue] | None = None

    @model_validator(mode="after")
    def _check_finished(self) -> Self:
        if self.status == "ok" and not self.metrics:
            raise ValueError('a score whose status is "ok" must have "metrics"')
        return self


class Model(_Record):
    """What was evaluated.

    Attributes:
        sha256: identifies the weights. Where it is None, ``source`` does.
        source: the file's name or the model's address, never a path of one machine.
        release: the official release's name, when the weights were asked for by it.
        caveat: what every table must say of this model, such as that its method was re-implemented.
        group: for a checkpoint made here, a label shared by runs that differ only in seed.
        step: for a checkpoint made here, its training step. Runs are grouped only at one step.
        history: for a checkpoint made here, one record per epoch, as in ``metrics.jsonl``.
    """

    name: str = Field(min_length=1)
    sha256: str | None = None
    arch: str | None = None
    branch: str | None = None
    pooling: str | None = None
    source: str | None = None
    release: str | None = None
    caveat: str | None = None
    group: str | None = None
    seed: int | None = None
    step: int | None = None
    history: list[dict[str, Number | None]] | None = None


class Result(_Record):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    model: Model
    environment: dict[str, JsonValue] = {}
    scores: list[Score] = []

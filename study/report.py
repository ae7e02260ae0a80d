"""The study's tables and figures, from whichever of its results a folder holds."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import sslbench
from sslbench.reporting.titles import model_title
from sslbench.runtime.files import make_folder
from sslbench.runtime.settings import read_yaml
from sslbench.schema import Model

_PROTOCOLS = {
    "knn cifar10 top1_k20": "k-NN", "kmeans cifar10 nmi": "k-means",
    "svm cifar10 map_n1": "1-shot SVM", "svm cifar10 map_full": "Full SVM",
    "retrieval cifar10 map": "Retrieval", "copy_detection cifar10 map_strong": "Copies",
    "knn flowers10 top1_k20": "Flowers", "knn fashion_mnist top1_k20": "Fashion",
    "rank cifar10 rankme": "RankMe",
}  # fmt: skip
_DIGITS = {"top1_k20": "k-NN", "nmi": "k-means", "map": "Retrieval"}
_BLUE = "#0072b2"


def tables(out: Path) -> dict[str, str]:
    found = {f"tuning on {file.parent.name}": _tuning(file) for file in _searches(out)}
    if (out / "digits.csv").exists():
        found["carp"] = _carp(pd.read_csv(out / "digits.csv"))
    if _has_all_runs(out):
        scores = _ranked(_scores(out))
        correlations = scores[list(_PROTOCOLS.values())].corr("spearman")
        rows = [[name, *(f"{r:.2f}" for r in row)] for name, row in correlations.iterrows()]
        found["agreement"] = _markdown(["", *correlations.columns], rows)
    return found


def draw(out: Path) -> None:
    figures = {}
    if (out / "digits.csv").exists():
        figures["carp"] = _carp_figure(pd.read_csv(out / "digits.csv"))
    if _has_all_runs(out):
        scores = _scores(out)
        figures |= {"scores": _scores_figure(out), "predictors": _predictors_figure(scores)}
    make_folder(out / "figures")
    for name, figure in figures.items():
        figure.savefig(out / f"figures/{name}.png", dpi=130, metadata={"Software": None})


def _has_all_runs(out: Path) -> bool:
    """The untrained network is scored last."""
    return (out / "transfer/random.json").exists()


def _searches(out: Path) -> list[Path]:
    return sorted(out.glob("tuning/*/trials.json"))


def _tuning(file: Path) -> str:
    """For each method, what the search changed and what that gained on the held-out images."""
    rows = []
    for method, trials in pd.DataFrame(json.loads(file.read_bytes())).groupby("method", sort=False):
        first, best = trials.iloc[0], trials.loc[trials.query("state == 'complete'").score.idxmax()]
        edges = read_yaml(file.with_name(f"{method}.yaml"))["tuning"]["at_edge"]
        changes = [
            f"`{key.partition('.')[2]}` {first.settings[key]:g} to {value:g}"
            + " (edge)" * (key in edges)
            for key, value in best.settings.items()
            if value != first.settings[key] or key in edges
        ]
        scores = f"{first.score:.1f}", f"{best.score:.1f}"
        rows.append([_title(method), *scores, ", ".join(changes) or "Nothing"])
    return _markdown(["Method", "Untuned", "Best", "What changed"], rows)


def _carp_cases(runs: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    usual = runs.query("branch == 'usual'")
    for (method, case), own in usual.groupby(["method", "case"], sort=False):
        if method == "carp" and "=" in case:
            yield f"CARP, {case.removeprefix('method.')}", own
        elif method in ("carp", "swav"):
            yield f"{_title(method)}, {case}", own
            if method == "carp":
                student = runs[(runs["branch"] == "student") & (runs["case"] == case)]
                yield f"CARP, {case}, the student", student


def _carp(runs: pd.DataFrame) -> str:
    rows = [
        [name, *(f"{own[key].mean():.1f} ± {own[key].std():.1f}" for key in _DIGITS)]
        for name, own in _carp_cases(runs)
    ]
    return _markdown(["Run", *_DIGITS.values()], rows)


def _carp_figure(runs: pd.DataFrame) -> Figure:
    cases = dict(_carp_cases(runs))
    figure = Figure((8, 4), layout="constrained")
    for axes, key in zip(figure.subplots(1, 2, sharey=True), ("nmi", "map"), strict=True):
        axes.axvline(cases["CARP, untuned"][key].mean(), color="0.7", linewidth=1)
        for place, own in enumerate(cases.values()):
            axes.plot(own[key], [-place] * len(own), "o", color=_BLUE, alpha=0.6)
        axes.set_yticks(range(0, -len(cases), -1), cases)
        axes.set_xlabel(f"{_DIGITS[key]} (%), for each seed")
        axes.grid(axis="y", color="0.92")
    return figure


def _records(out: Path) -> pd.DataFrame:
    """A row for each model, or group of seeds, and protocol."""
    frame = pd.concat([sslbench.compare(out / folder) for folder in ("tuned", "transfer")])
    frame = frame.query("kind != 'run'")
    keys = frame["benchmark"] + " " + frame["dataset"] + " " + frame["metric"]
    return frame.assign(protocol=keys.map(_PROTOCOLS), model=_names(frame))


def _scores(out: Path) -> pd.DataFrame:
    """The minutes are the first seed's, so that the others may run on any machine."""
    first = sslbench.compare(list(out.glob("tuned/*-seed1.json"))).drop_duplicates("model")
    seconds = first.set_index(_names(first))["budget_seconds"]
    return _records(out).pivot_table("value", "model", "protocol").assign(minutes=seconds / 60)


def _names(records: pd.DataFrame) -> pd.Series:
    return records["model"].str.replace(r"-seed\d+$", "", regex=True).map(_title)


def _ranked(scores: pd.DataFrame) -> pd.DataFrame:
    """The self-supervised methods. With the baselines, any two protocols would seem to agree."""
    return scores.drop(map(_title, ("supervised", "pixels", "random")), errors="ignore")


def _scores_figure(out: Path) -> Figure:
    records = _records(out).set_index(["protocol", "model"]).sort_index()
    order = records.loc["k-NN"].sort_values("value").index
    figure = Figure((9, 4), layout="constrained")
    titles = {"k-NN": "CIFAR-10", "Flowers": "Flowers", "Fashion": "Fashion-MNIST"}
    for axes, (protocol, title) in zip(
        figure.subplots(1, 3, sharey=True), titles.items(), strict=True
    ):
        own = records.loc[protocol].loc[order]
        axes.hlines(order, own["low"], own["high"], color=_BLUE)
        axes.plot(own["value"], order, "o", color=_BLUE)
        axes.set(title=title, xlabel="k-NN (%), with 95% intervals")
        axes.grid(axis="y", color="0.92")
    return figure


def _predictors_figure(scores: pd.DataFrame) -> Figure:
    scores, figure = _ranked(scores), Figure((9, 4), layout="constrained")
    labels = {"minutes": "Minutes of training, on one core", "RankMe": "RankMe"}
    for axes, (key, label) in zip(figure.subplots(1, 2, sharey=True), labels.items(), strict=True):
        axes.plot(scores[key], scores["k-NN"], "o", color=_BLUE)
        for name, row in scores.iterrows():
            axes.annotate(name, (row[key], row["k-NN"]), (4, 3), textcoords="offset points", size=8)
        axes.set(xlabel=label, ylabel="k-NN on CIFAR-10 (%)")
        axes.margins(x=0.2)
        axes.label_outer()
    return figure


def _title(name: str) -> str:
    return model_title(name, Model(name=name, source=name))


def _markdown(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [heads, ["---"] * len(heads), *rows])

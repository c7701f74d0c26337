"""The arithmetic: from samples to the record of a run, and from several records to one."""

import statistics
from collections.abc import Iterable
from typing import Any

from cases import FIGURES, RATIOS, Ratio

Record = dict[str, Any]
Samples = dict[str, list[dict[str, float]]]  # by side


def spread(values: list[float]) -> Record:
    return {
        "median": statistics.median(values),
        "least": min(values),
        "most": max(values),
        "samples": values,
    }


def summarise(samples: Samples) -> Record:
    return {
        side: {metric: spread([row[metric] for row in rows]) for metric in rows[0]}
        for side, rows in samples.items()
    }


def advantage(ratio: Ratio, ours: float, other: float) -> float:
    return other / ours if ratio.metric.endswith("_us") else ours / other


def best_other(ratio: Ratio, sides: Record) -> str:
    return min(ratio.others, key=lambda o: advantage(ratio, 1, sides[o][ratio.metric]["median"]))


def figures_of(sides: Record) -> dict[str, float]:
    return {f.name: sides[f.side][f.metric]["median"] for f in FIGURES if f.side in sides}


def record_of(samples: Samples, absent: dict[str, str]) -> Record:
    """A ratio is the median of its rounds, since a machine's speed changes between them."""
    sides = summarise({side: rows for side, rows in samples.items() if side not in absent})
    ratios, ranges, missing = {}, {}, {}
    for ratio in RATIOS:
        names = ratio.ours, *ratio.others
        if all(name in sides for name in names):
            ours = sides[ratio.ours][ratio.metric]
            other = sides[best_other(ratio, sides)][ratio.metric]
            pairs = zip(ours["samples"], other["samples"], strict=True)
            rounds = [advantage(ratio, *pair) for pair in pairs]
            ratios[ratio.name] = statistics.median(rounds)
            ranges[ratio.name] = [min(rounds), max(rounds)]
        elif all(name in sides or name in absent for name in names):
            missing[ratio.name] = next(absent[name] for name in names if name in absent)
    missing |= {figure.name: absent[figure.side] for figure in FIGURES if figure.side in absent}
    return {
        "ratios": ratios,
        "ranges": ranges,
        "targets": {ratio.name: ratio.target for ratio in RATIOS},
        "missing": missing,
        "figures": figures_of(sides),
        "sides": sides,
        "runs": 1,
    }


def collect(tables: Iterable[Record]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    for table in tables:
        for name, value in table.items():
            columns.setdefault(name, []).append(value)
    return columns


def merge(records: list[Record]) -> Record:
    """The median of whole runs. Each run's median becomes one sample."""
    if len(records) == 1:
        return records[0]
    ratios = collect(record["ratios"] for record in records)
    medians = collect(
        {side: {m: s["median"] for m, s in row.items()} for side, row in record["sides"].items()}
        for record in records
    )
    sides = summarise(medians)
    figures = figures_of(sides)
    reasons = collect(record["missing"] for record in records)
    return records[-1] | {
        "ratios": {name: statistics.median(values) for name, values in ratios.items()},
        "ranges": {name: [min(values), max(values)] for name, values in ratios.items()},
        "missing": {n: r[-1] for n, r in reasons.items() if n not in ratios and n not in figures},
        "figures": figures,
        "sides": sides,
        "runs": len(records),
    }

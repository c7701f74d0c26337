"""A record as tables, which are Markdown and also line up on a terminal."""

from cases import FIGURES, RATIOS, Ratio
from results import Record, best_other

UNITS = {"items_per_s": "/s", "bytes_per_s": "B/s"}
PREFIXES = (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (0, "")


def number(value: float) -> str:
    """Three digits, and never an exponent."""
    return f"{value:.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def measured(side: Record, metric: str) -> str:
    median, least, most = (side[metric][which] for which in ("median", "least", "most"))
    scale, prefix = next(pair for pair in PREFIXES if median >= pair[0])
    if metric in UNITS:
        scale, unit, tail = scale or 1, prefix + UNITS[metric], ""
    else:
        scale, unit = 1, "µs"
        tail = f", p99 {number(side['p99_us']['median'])}" if metric == "p50_us" else ""
    return f"{number(median / scale)} {unit} ({number(least / scale)}-{number(most / scale)}){tail}"


def table(rows: list[list[str]]) -> str:
    """Nothing if there is only the heading."""
    if len(rows) == 1:
        return ""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "".join("| " + " | ".join(map(str.ljust, row, widths)) + " |\n" for row in rows)


def ratio_row(ratio: Ratio, record: Record) -> list[str]:
    if ratio.name in record["missing"]:
        return [ratio.name, "", "", "", f"{ratio.target:g}", "missing"]
    value, (least, most) = record["ratios"][ratio.name], record["ranges"][ratio.name]
    sides = record["sides"]
    return [
        ratio.name,
        measured(sides[ratio.ours], ratio.metric),
        measured(sides[best_other(ratio, sides)], ratio.metric),
        f"{number(value)} ({number(least)}-{number(most)})",
        f"{ratio.target:g}",
        "met" if value >= ratio.target else "short",
    ]


def ratio_table(record: Record) -> str:
    known = record["ratios"] | record["missing"]
    rows = [ratio_row(ratio, record) for ratio in RATIOS if ratio.name in known]
    return table([["Case", "libstage", "Other side", "Ratio", "Target", "Result"], *rows])


def figure_table(record: Record) -> str:
    rows = [["Figure", "Value", "At most", "Result"]]
    for figure in FIGURES:
        if (value := record["figures"].get(figure.name)) is None:
            continue
        rows.append([figure.label, f"{number(value)} {figure.unit}".strip(), "", ""])
        if "bare_late_ms" in (side := record["sides"][figure.side]):
            own, bare = (number(side[f"{whose}_late_ms"]["median"]) for whose in ("own", "bare"))
            rows[-1][1] += f" (own {own}, bare {bare})"
        if figure.at_most:
            verdict = "met" if value <= figure.at_most else "over"
            rows[-1][2:] = f"{figure.at_most:g} {figure.unit}", verdict
    return table(rows)


def side_table(record: Record) -> str:
    """Those that were measured for no ratio or figure, because they were asked for alone."""
    ratios = [ratio for ratio in RATIOS if ratio.name in record["ratios"]]
    shown = {name for ratio in ratios for name in (ratio.ours, *ratio.others)}
    rows = [["Side", "Value"]]
    for name, side in record["sides"].items():
        metric = next((m for m in ("p50_us", "items_per_s", "bytes_per_s") if m in side), None)
        if metric and name not in shown and name != "latency_blocking":
            rows.append([name, measured(side, metric)])
    return table(rows)


def text(record: Record) -> str:
    method = f"{record['rounds']} rounds"
    if record["runs"] > 1:
        method = f"{record['runs']} whole runs of {method} each"
    parts = (
        f"The median of {method}, with the least and the most in brackets.\n",
        ratio_table(record),
        figure_table(record),
        side_table(record),
        "".join(f"- Missing: {name}: {why}\n" for name, why in record["missing"].items()),
    )
    return "\n".join(part for part in parts if part)


def machine_text(record: Record) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    return f"Hardware: {record['hardware']}.\n\nVersions: {versions}.\n"

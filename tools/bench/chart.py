"""The ratios as an SVG: bars from 1 on a logarithmic scale, each with its range and its target."""

import math

from cases import RATIOS
from results import Record
from tables import number

WIDTH, LEFT, RIGHT, TOP, ROW = 860, 250, 790, 52, 22
INK, GRID, MET, SHORT = "#24292f", "#d0d7de", "#2f6fb3", "#d9730d"


def label(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}">{words}</text>'


def line(x1: float, y1: float, x2: float, y2: float, colour: str, width: int = 1) -> str:
    return (
        f'<line x1="{x1:.1f}" y1="{y1}" x2="{x2:.1f}" y2="{y2}" stroke="{colour}" '
        f'stroke-width="{width}"/>'
    )


def legend() -> list[str]:
    return [
        label(10, 20, "Times better than the other side"),
        line(LEFT, 16, LEFT + 20, 16, MET, 12),
        label(LEFT + 26, 20, "target met"),
        line(LEFT + 120, 16, LEFT + 140, 16, SHORT, 12),
        label(LEFT + 146, 20, "short of it"),
        line(LEFT + 240, 7, LEFT + 240, 25, INK, 3),
        label(LEFT + 248, 20, "target"),
        line(LEFT + 320, 16, LEFT + 340, 16, INK),
        label(LEFT + 346, 20, "least to most"),
    ]


def draw(record: Record) -> str:
    ratios = [ratio for ratio in RATIOS if ratio.name in record["ratios"]]
    values = [1, 2, *(v for r in ratios for v in (r.target, *record["ranges"][r.name]))]
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    bottom = TOP + ROW * len(ratios)

    def x(value: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log10(value) - low) / (high - low)

    shapes = legend()
    for tick in (10.0**power for power in range(low, high + 1)):
        shapes.append(line(x(tick), TOP, x(tick), bottom, INK if tick == 1 else GRID))
        shapes.append(label(x(tick), TOP - 6, f"{tick:g}", "middle"))
    for row, ratio in enumerate(ratios):
        y = TOP + ROW * row + ROW // 2
        value, (least, most) = record["ratios"][ratio.name], record["ranges"][ratio.name]
        shapes += [
            label(LEFT - 10, y + 4, ratio.name, "end"),
            line(x(1), y, x(value), y, MET if value >= ratio.target else SHORT, 12),
            line(x(least), y, x(most), y, INK),
            line(x(ratio.target), y - 9, x(ratio.target), y + 9, INK, 3),
            label(WIDTH - 10, y + 4, number(value), "end"),
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 10}" '
            f'font-family="sans-serif" font-size="13" fill="{INK}">',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )

#!/usr/bin/env python3
"""Runs libstage turn about with its peers, and holds the ratios against their targets."""

import argparse
import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import chart
import machine
import tables
from cases import FIGURES, RATIOS, SIDES, Side, select
from results import Record, Samples, merge, record_of
from runner import HERE, Failed, Missing, Runner

GENERATED = re.compile(r"(?<=<!-- bench.py: begin -->\n).*(?=<!-- bench.py: end -->)", re.DOTALL)


def say(message: str) -> None:
    print(f"bench: {message}", file=sys.stderr, flush=True)


def measure(sides: list[Side], build: Path, rounds: int, seconds: float) -> Record:
    samples: Samples = {}
    absent: dict[str, str] = {}
    failed = []
    start = time.monotonic()
    with Runner(build) as runner:
        for number in range(rounds):
            for side in sides:
                if side.needs in absent:
                    absent[side.name] = absent[side.needs]
                if side.name in absent or (side.once and number):
                    continue
                try:
                    sample = runner.sample(side, seconds * side.length)
                    samples.setdefault(side.name, []).append(sample)
                except (Missing, Failed) as error:
                    absent[side.name] = str(error)
                    say(f"{side.name}: {error}")
                    if isinstance(error, Failed) and not side.peer:
                        failed.append(side.name)
            say(f"round {number + 1} of {rounds} done after {time.monotonic() - start:.0f} s")
    return record_of(samples, absent) | {
        "failed": failed,
        "rounds": rounds,
        "seconds": seconds,
        "hardware": machine.hardware(),
        "versions": machine.versions(),
    }


def write_docs(record: Record, page: Path) -> None:
    picture = page.with_suffix(".svg")
    section = "\n".join(
        [
            tables.machine_text(record),
            f"![Each ratio beside its target]({picture.name})\n",
            tables.text(record),
        ]
    )
    text, found = GENERATED.subn(lambda _: section, page.read_text())
    if not found:
        raise ValueError(f"{page} lacks the comments that mark where the figures go")
    picture.write_text(chart.draw(record))
    page.write_text(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="sides, or parts of the names of ratios and figures (all)")
    add("--list", action="store_true", help="show those names")
    add("--rounds", type=int, default=5, help="samples of each side (5)")
    add("--seconds", type=float, default=0.5, help="timed span of most samples (0.5)")
    add("--build", type=Path, default=HERE.parents[1], help="the build folder (the source tree)")
    add(
        "--merge", type=Path, nargs="+", metavar="FILE", help="run nothing: take these runs' median"
    )
    add("--json", default=os.environ.get("BENCH_JSON"), help="write the record ($BENCH_JSON)")
    add("--chart", type=Path, metavar="SVG", help="draw the ratios")
    add("--docs", type=Path, metavar="PAGE", help="renew this page's figures and its chart")
    args = parser.parse_args()
    if args.rounds < 1 or not args.seconds > 0:
        parser.error("--rounds and --seconds must be positive")
    return args


def list_names() -> None:
    for ratio in RATIOS:
        print(f"ratio  {ratio.name}: {ratio.ours} against {' or '.join(ratio.others)}")
    for figure in FIGURES:
        print(f"figure {figure.name}: {figure.metric} of {figure.side}")
    for side in SIDES:
        print(f"side   {side.name}: tools/bench/{side.program} {' '.join(side.args)}")


def main() -> int:
    args = parse_arguments()
    if args.list:
        list_names()
        return 0
    if args.merge:
        record = merge([json.loads(path.read_text()) for path in args.merge])
    else:
        record = measure(select(args.names), args.build.resolve(), args.rounds, args.seconds)
    print(tables.text(record), end="")
    if args.json:
        Path(args.json).write_text(json.dumps(record, indent=1) + "\n")
    if args.chart:
        args.chart.write_text(chart.draw(record))
    if args.docs:
        write_docs(record, args.docs)
    if record["failed"]:
        say(f"failed: {', '.join(record['failed'])}")
    return bool(record["failed"])


if __name__ == "__main__":
    # Unwinding is what ends the servers.
    for ending in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main())
    except (OSError, ValueError) as problem:
        say(str(problem))
        sys.exit(2)

"""The command line of the measuring programs in Python, which is like that of those in C."""

import argparse
import json
import sys
from collections.abc import Callable, Mapping

WARM_SHARE = 0.3  # of the timed span

Sample = dict[str, float]  # by metric
Case = Callable[[float], float | Sample]  # from seconds to items a second, or to other figures


def require(ok: object, message: str) -> None:
    if not ok:
        raise RuntimeError(message)


def main(cases: Mapping[str, Case]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "case",
        nargs="?",
        choices=cases,
        help='without one, answer each "CASE SECONDS" on stdin, so that imports are paid once',
    )
    parser.add_argument("--seconds", type=float, default=1)
    args = parser.parse_args()
    for line in [f"{args.case} {args.seconds}"] if args.case else sys.stdin:
        name, seconds = line.split()
        sample = cases[name](float(seconds))
        print(
            json.dumps(sample if isinstance(sample, dict) else {"items_per_s": sample}), flush=True
        )

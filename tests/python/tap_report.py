"""A pytest plugin that writes TAP to descriptor 3, and leaves the details to pytest's report."""

import itertools
import os

os.set_inheritable(3, False)
numbers = itertools.count(1)


def emit(line):
    os.write(3, f"{line}\n".encode())


def emit_result(report):
    name = report.nodeid.removeprefix("tests/python/").replace("#", "")
    directive = f" # SKIP {report.longrepr[2].splitlines()[0]}" if report.skipped else ""
    emit(f"{'not ok' if report.failed else 'ok'} {next(numbers)} {name}{directive}")


def pytest_sessionstart():
    emit("TAP version 13")


def pytest_collectreport(report):
    if not report.passed:
        emit_result(report)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        emit_result(report)


def pytest_sessionfinish():
    emit(f"1..{next(numbers) - 1}")

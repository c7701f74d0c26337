"""Waiting for a state, with a deadline that only a broken test meets."""

import time

PATIENCE = 60


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)


def until_parked(handle, count=1):
    def parked():
        stats = handle.stats()
        return stats["parked_reads"] + stats["parked_puts"]

    until(lambda: parked() == count)

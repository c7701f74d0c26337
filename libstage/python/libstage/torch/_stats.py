"""Where an epoch's time went."""

import time
from typing import Any

# A trainer that waits for more than this share of its time is held back by the loader.
WAITING_SHARE = 0.05


class Stats:
    """The times of one epoch, up to the last batch that it has yielded."""

    def __init__(self, workers: int) -> None:
        self.busy = [0.0] * workers
        self.restarts = 0
        self._batches = 0
        self._began = self._last = self._first = time.monotonic()
        self._waited = self._first_wait = 0.0

    def count_batch(self, asked_at: float) -> None:
        self._last = time.monotonic()
        self._waited += self._last - asked_at
        if not self._batches:
            self._first, self._first_wait = self._last, self._waited
        self._batches += 1

    def to_dict(self) -> dict[str, Any]:
        seconds = self._last - self._began
        # Every loader makes the trainer wait for the first batch.
        waits = self._waited - self._first_wait > WAITING_SHARE * (self._last - self._first)
        return {
            "batches": self._batches,
            "seconds": seconds,
            "waited": self._waited,
            "busy": [min(each / seconds, 1.0) if seconds else 0.0 for each in self.busy],
            "restarts": self.restarts,
            "bottleneck": None if self._batches < 2 else "loader" if waits else "trainer",
        }

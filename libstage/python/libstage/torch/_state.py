"""What a loader keeps from one epoch to the next."""

import weakref
from typing import TYPE_CHECKING, Any

import torch

from ._gpu import Card
from ._options import Carrier, Options
from ._packing import CPU
from ._position import Position
from ._stats import Stats

if TYPE_CHECKING:
    from ._service import Seat

# The one attribute that is added to a loader, whose other names belong to its subclasses.
ATTRIBUTE = "_libstage"


class State:
    """A copy of the loader gets only the options."""

    def __init__(self, options: Options, resumable: bool) -> None:
        self.options = options
        self.resumable = resumable  # the loader has a state_dict(), so snapshots are worth taking
        self.position: Position | None = None  # of the latest epoch
        self.loaded: Position | None = None  # where the next is to begin
        self.stats = Stats(0)
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.seat: Seat | None = None  # among those who share the workers
        self.shared_epochs = 0  # that have been begun in that seat
        self._card: Card | None = None
        self._card_for = CPU

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self.options, self.resumable)

    def card(self) -> Card | None:
        device: torch.device = self.options.device
        if device != self._card_for:
            self._card, self._card_for = Card(device) if device.type == "cuda" else None, device
        return self._card

    def close(self) -> None:
        for iterator in list(self.iterators):
            iterator._shutdown_workers()
        for held in self._card, self.seat:
            if held is not None:
                held.close()
        self._card, self._card_for, self.seat = None, CPU, None


def options_of(loader: Any) -> Options | None:
    """Give a loader's own options, or those of the loader from which it was rebuilt."""
    if ATTRIBUTE in vars(loader):
        return state_of(loader).options
    timeout = vars(loader).get("timeout")
    return timeout.options if isinstance(timeout, Carrier) else None


def state_of(loader: Any) -> State:
    if ATTRIBUTE not in vars(loader):
        options = options_of(loader)
        vars(loader)[ATTRIBUTE] = State(options or Options(), resumable=options is not None)
    state: State = vars(loader)[ATTRIBUTE]
    return state

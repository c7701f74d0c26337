"""libstage on a Ray cluster. Ray places the processes, and libstage moves their data."""

from ._data import write
from ._session import Session, start

__all__ = ["Session", "start", "write"]

"""libstage on a Ray cluster. Ray places the processes, and libstage moves their data."""

from ._data import write
from ._session import Session, start
from ._workers import Workers

__all__ = ["Session", "Workers", "start", "write"]

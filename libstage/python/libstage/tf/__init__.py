"""TensorFlow's MapStagingArea on a libstage map, and maps as tf.data datasets."""

from ._dataset import dataset
from ._staging import MapStagingArea

__all__ = ["MapStagingArea", "dataset"]

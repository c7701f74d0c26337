"""TensorFlow's MapStage and MapUnstage at their best: two graph loops, with no Python per item."""

import threading
from collections.abc import Callable
from time import perf_counter as now
from typing import Any

import numpy as np
import tensorflow as tf
from sampling import WARM_SHARE, main, require

SIZE = 64
DEPTH = 256
UNROLL = 16  # dilutes the cost of the loop itself


def loop(count: Any, step: Callable[[Any, Any], Any]) -> Any:
    def body(key: Any, total: Any) -> Any:
        for _ in range(UNROLL):
            key, total = step(key, total)
        return key, total

    start = tf.constant(0, tf.int64), tf.zeros([2], tf.uint8)
    return tf.while_loop(lambda key, _: key < count, body, start, parallel_iterations=1)[1]


class Stream:
    """One thread stages the same tensor under each key, and another sums the ends of each."""

    def __init__(self) -> None:
        with tf.Graph().as_default():
            self.count = tf.compat.v1.placeholder(tf.int64, [])
            self.item = tf.compat.v1.placeholder(tf.uint8, [SIZE])
            self.ends = tf.constant([0, SIZE - 1])
            self.area = dict(
                indices=tf.constant([0]), dtypes=[tf.uint8], capacity=DEPTH, shared_name="items"
            )
            self.puts, self.pops = loop(self.count, self.put), loop(self.count, self.pop)
            config = tf.compat.v1.ConfigProto(
                inter_op_parallelism_threads=4, intra_op_parallelism_threads=1
            )
            self.session = tf.compat.v1.Session(config=config)
        # A session copies a fed array unless it is aligned to 64 bytes.
        raw = np.ones(SIZE + 64, np.uint8)
        self.payload = raw[-raw.ctypes.data % 64 :][:SIZE]
        self.run(0)

    def put(self, key: Any, total: Any) -> Any:
        staged = tf.raw_ops.MapStage(key=key, values=[self.item], **self.area)
        with tf.control_dependencies([staged]):
            return key + 1, total

    def pop(self, key: Any, total: Any) -> Any:
        item = tf.raw_ops.MapUnstage(key=key, **self.area)[0]
        item.set_shape([SIZE])
        with tf.control_dependencies([item]):
            return key + 1, total + tf.gather(item, self.ends)

    def run(self, about: float) -> float:
        count = (int(about) // UNROLL + 1) * UNROLL
        feed = {self.count: count, self.item: self.payload}
        start = now()
        producer = threading.Thread(target=self.session.run, args=(self.puts, feed))
        producer.start()
        total = self.session.run(self.pops, feed)
        producer.join()
        rate = count / (now() - start)
        require(all(total == count % 256), "what arrived is not what was sent")
        return rate

    def measure(self, seconds: float) -> float:
        """A loop's length is fixed at its start, so each run sizes the next."""
        return self.run(self.run(self.run(1024) * seconds * WARM_SHARE) * seconds)


if __name__ == "__main__":
    tf.compat.v1.disable_control_flow_v2()
    main({"tensorflow_64": Stream().measure})

"""Free finished plans. They are full of cycles, and the command line collects those rarely."""

import gc
import sys

_GROWTH = 1.5


class Collector:
    """Collects only once the heap has grown, so that the cost stays in proportion to the work."""

    def __init__(self) -> None:
        self._blocks = sys.getallocatedblocks()

    def collect(self) -> None:
        if sys.getallocatedblocks() > self._blocks * _GROWTH:
            gc.collect()
            self._blocks = sys.getallocatedblocks()

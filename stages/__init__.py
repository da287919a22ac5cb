"""The built-in stages. None imports another; what they share has a module of its own."""

from convert_large.stages.cast import Cast
from convert_large.stages.clip import Clip
from convert_large.stages.loader import Loader
from convert_large.stages.split import Split
from convert_large.stages.statistics import Statistics
from convert_large.stages.writer import Writer

__all__ = ["Cast", "Clip", "Loader", "Split", "Statistics", "Writer"]

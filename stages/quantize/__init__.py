"""Quantize: store weights as blocks of 4- or 8-bit integers."""

from convert_large.stages.quantize.stage import Quantize

__all__ = ["Quantize"]

"""Round the matrices of the products that share an input, band by band, and judge the result."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from convert_large.pipeline.graph.place import Place
from convert_large.pipeline.numbers.dtypes import Array
from convert_large.pipeline.storage import checksums
from convert_large.stages.quantize.calibration.moments import Moments
from convert_large.stages.quantize.calibration.results import (
    IN_THE_GRAPH,
    Matrix,
    Rounded,
    block_type,
    form_of,
)
from convert_large.stages.quantize.calibration.rounding import round_in_turn
from convert_large.stages.quantize.packing import Blocks, not_finite, paired, round_blocks, unpaired
from convert_large.stages.quantize.scheme import Layout, Scheme

_BEARABLE = 0.02
"""The share of a product's variation that rounding its input to 8 bits may cost."""


class Study:
    """The statistics of one input, ready for rounding."""

    def __init__(self, moments: Moments, folder: Path, *, scales: bool, block: int | None) -> None:
        """Without a `block`, errors are not fed back, and only the inputs' sizes count."""
        self.moments, self.folder = moments, folder
        self.factors = moments.factors() if scales else np.ones(len(moments.squares), np.float32)
        self.feedback = moments.feedback(self.factors, block) if block else None
        importance = moments.squares * self.factors**2
        self.importance = (importance / importance.max()).astype(np.float32).tobytes()
        self.file = ""
        if scales:
            (folder / "factors").write_bytes(self.factors.astype("<f4").tobytes())
            self.file = _name_by_content(folder / "factors")


class Product:
    """One matrix, whose bands come in order. With `rounds` false it is only judged."""

    study: Study
    """Of the inputs to the bands that come next."""

    def __init__(self, place: Place, schemes: Sequence[Scheme], *, rounds: bool) -> None:
        self._place, self._schemes, self._rounds = place, schemes, rounds
        self._sums: dict[Scheme, defaultdict[str, float]] = {s: defaultdict(float) for s in schemes}
        self._stem = os.urandom(8).hex()

    def add(self, first: int, band: Array) -> None:
        for number, scheme in enumerate(self._schemes):
            only = scheme.only or range(math.prod(scheme.outer))
            part = band[:, max(only.start - first, 0) : max(only.stop - first, 0)]
            if part.size:
                self._judge(part, scheme)
                if self._rounds:
                    self._write(
                        self._round(part, scheme), scheme, number, max(first - only.start, 0)
                    )

    def result(self, probe: str) -> Matrix:
        noise, variation = (
            sum(s[key] for s in self._sums.values()) for key in ("noise", "variation")
        )
        matrix = Matrix(self._place.name, probe, noise < _BEARABLE**2 * variation, [])
        if not self._rounds:
            return matrix
        rounded = [
            Rounded(
                form_of(scheme),
                _name_by_content(self.study.folder / f"{self._stem}-{number}"),
                _ratio(sums["error"], sums["norm"]),
                math.sqrt(sums["norm"]),
                sums["largest"],
                _ratio(sums["calibrated"], sums["output"]),
                _ratio(sums["plain"], sums["output"]),
            )
            for number, (scheme, sums) in enumerate(self._sums.items())
        ]
        study = self.study
        few = study.factors.tolist() if study.file and len(study.factors) <= IN_THE_GRAPH else []
        return replace(matrix, rounded=rounded, factors=study.file, few_factors=few)

    @np.errstate(all="ignore")
    def _judge(self, weights: Array, scheme: Scheme) -> None:
        sample, sums = self.study.moments.sample, self._sums[scheme]
        factors = self.study.factors if self._rounds else np.float32(1)
        if len(outputs := sample @ weights):
            noise = _rounding_noise(sample * factors, scheme.block) / factors
            sums["output"] += _squares(outputs)
            sums["variation"] += _squares(outputs - outputs.mean(0))
            sums["noise"] += _squares(noise @ weights)

    def _round(self, weights: Array, scheme: Scheme) -> Array:
        study, sums = self.study, self._sums[scheme]
        factors, sample = study.factors, study.moments.sample
        form = replace(
            scheme, source=weights.shape, axis=0, only=None, in_halves=False, layout=Layout.PACKED
        )
        work = np.ascontiguousarray(weights)
        plain = round_blocks(work, 0, form, {})
        if not math.isfinite(plain.loss.norm):
            raise not_finite(self._place)
        sums["norm"] += plain.loss.norm**2
        sums["largest"] = max(sums["largest"], plain.largest, key=abs)
        sums["plain"] += _squares(sample @ _errors(work, plain, form))
        if study.feedback is None:
            work, order = work / factors[:, None], np.arange(len(work))
            blocks = round_blocks(work, 0, replace(form, importance=study.importance), {})
            codes, scales, zeros, errors = (
                blocks.codes,
                blocks.scales,
                blocks.zeros,
                _errors(work, blocks, form),
            )
        else:
            errors = work = work[order := study.feedback.order]
            errors /= factors[order, None]
            codes, scales, zeros = (
                x.T.copy() for x in round_in_turn(errors, study.feedback, form, study.moments.spent)
            )
            codes = paired(codes) if form.bits == 4 else codes
        errors *= factors[order, None]
        sums["error"] += _squares(errors)
        sums["calibrated"] += _squares(sample[:, order] @ errors)
        result = np.empty(scales.shape, block_type(form))
        result["codes"] = codes.view(result.dtype["codes"])
        result["scale"], result["zero"] = scales, zeros
        return result

    def _write(self, blocks: Array, scheme: Scheme, number: int, first: int) -> None:
        with (self.study.folder / f"{self._stem}-{number}").open("r+b" if first else "wb") as file:
            for index, line in enumerate([blocks] if scheme.axis else blocks.T):
                position = first * scheme.blocks if scheme.axis else index * scheme.outer[0] + first
                file.seek(position * blocks.itemsize)
                file.write(line.tobytes())


def _errors(weights: Array, blocks: Blocks, scheme: Scheme) -> Array:
    codes = unpaired(blocks.codes) if scheme.bits == 4 else blocks.codes
    values = np.ascontiguousarray(codes.T).reshape(scheme.blocks, scheme.block, -1)
    values = values - blocks.zeros.T.astype(np.float32)[:, None]
    values *= blocks.scales.T.copy()[:, None]
    values = values.reshape(-1, len(codes))[: len(weights)]
    errors: Array = np.subtract(weights, values, out=values)
    return errors


def _rounding_noise(rows: Array, block: int) -> Array:
    """Return what onnxruntime's `accuracy_level=4` adds to a product's input."""
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % block)])
    blocks = padded.reshape(-1, block)
    steps = np.abs(blocks).max(1, keepdims=True, initial=1e-30) / 127
    noise: Array = np.rint(blocks / steps) * steps - blocks
    return noise.reshape(padded.shape)[:, : rows.shape[1]]


def _squares(values: Array) -> float:
    return float(np.einsum("ij,ij->", values, values, dtype=np.float64))


def _ratio(part: float, whole: float) -> float:
    return math.sqrt(part / whole) if 0 < whole < math.inf and math.isfinite(part) else 0.0


def _name_by_content(path: Path) -> str:
    return path.replace(path.with_name(checksums.hash_file(path))).name

"""Quantize the blocks of a matrix. numba compiles this, in a process of its own: see native.py.

The work is done on a tile whose columns, or lanes, are blocks, so that every loop over the lanes
becomes vector instructions. No sum is reordered, so all processors give the same bytes.
"""
# numba infers the types, and mypy cannot follow its intrinsics.
# mypy: ignore-errors

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

F, U = np.float32, np.uint32
LANES, PITCH = 256, 272  # A pitch of 256 would collide in the cache.
FLOAT, FLOAT16 = 1, 10  # As in ONNX.
# With 15 steps, finer steps are worth more than the few extreme values that they cut off.
SHRINKS = (F(1), F(0.94), F(0.88))

inlined = numba.njit(inline="always", error_model="numpy")


@intrinsic(prefer_literal=True)
def on_stack(context, size):
    def generate(context, builder, signature, arguments):
        item = context.get_data_type(types.float32)
        memory = cgutils.alloca_once(builder, item, size=size.literal_value)
        memory.align = 64
        return memory

    return types.CPointer(types.float32)(size), generate


@intrinsic
def as_pointer(context, pointer, item):
    result = types.CPointer(item.instance_type)

    def generate(context, builder, signature, arguments):
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return result(pointer, item), generate


@intrinsic
def fused(context, a, b, c):
    """Return a * b + c, rounded once on every processor."""
    return a(a, b, c), lambda context, builder, signature, arguments: builder.fma(*arguments)


@inlined
def clamp(value, low, high):
    """NaN becomes `low`."""
    value = value if value > low else low
    return value if value < high else high


@inlined
def whole(value):
    """Return a whole number below 65536 as an integer."""
    return U(F(value + F(1 << 23)).view(U) & U(0xFFFF))


@inlined
def from_float32(bits):
    return U(bits).view(F)


@inlined
def from_bfloat16(bits):
    return U(U(bits) << U(16)).view(F)


@inlined
def from_float16(bits):
    magnitude = U(U(bits) & U(0x7FFF))
    normal = U((magnitude << U(13)) + U(0x38000000 if magnitude < 0x7C00 else 0x70000000)).view(F)
    value = F(np.int32(magnitude)) * F(2**-24) if magnitude < 0x400 else normal
    return -value if bits & 0x8000 else value


@inlined
def load(tile, source, widen, start, depth, lanes, columns, axis):
    if axis:
        for j in range(lanes):
            for i in range(depth):
                tile[i * PITCH + j] = widen(source[start + j * columns + i])
    else:
        for i in range(depth):
            for j in range(lanes):
                tile[i * PITCH + j] = widen(source[start + i * columns + j])


@inlined
def storable(scale, scale_type):
    """Round a scale to its type, so that the codes suit what is stored."""
    dropped = U(0 if scale_type == FLOAT else 13 if scale_type == FLOAT16 else 16)
    scale = U(U(F(scale).view(U) + (U(1) << dropped >> U(1))) >> dropped << dropped).view(F)
    subnormal = clamp(scale + F(0.5) - F(0.5), F(2**-24), F(1))
    if scale_type == FLOAT16:
        return subnormal if scale < F(2**-14) else clamp(scale, F(0), F(65504))
    return clamp(scale, F(2**-123), F(np.inf))


@inlined
def zero_point(low, high, scale, top, symmetric):
    centred = np.rint(clamp(top * F(0.5) - (low * F(0.5) + high * F(0.5)) / scale, F(0), top))
    return centred + F(symmetric) * ((top + F(1)) * F(0.5) - centred)


@inlined
def measure(tile, block, lanes, low, high):
    """The range includes zero, so that zero is exact."""
    for j in range(lanes):
        low[j] = high[j] = 0
    for first in range(0, block, 8):
        for j in range(lanes):
            least, most = low[j], high[j]
            for i in range(8):
                value = tile[(first + i) * PITCH + j]
                least, most = value if value < least else least, value if value > most else most
            low[j], high[j] = least, most


@inlined
def search(tile, block, lanes, low, high, importance, top, symmetric, scale, zero):
    """Try a few scales, refit each to its codes by least squares, and keep the best."""
    plain, best, inverse, point = on_stack(256), on_stack(256), on_stack(256), on_stack(256)
    overlap, square = on_stack(256), on_stack(256)
    for j in range(lanes):
        plain[j], best[j] = scale[j], F(0)
    for shrink in SHRINKS:
        for j in range(lanes):
            inverse[j], overlap[j], square[j] = F(1) / (plain[j] * shrink), F(0), F(0)
            point[j] = zero_point(low[j], high[j], plain[j] * shrink, top, symmetric)
        for first in range(0, block, 8):
            for j in range(lanes):
                a, b, lowest, highest = overlap[j], square[j], -point[j], top - point[j]
                for i in range(8):
                    value = tile[(first + i) * PITCH + j] * inverse[j]
                    step = np.rint(clamp(value, lowest, highest))
                    weighted = step * importance[first + i]
                    a, b = fused(weighted, value, a), fused(weighted, step, b)
                overlap[j], square[j] = a, b
        for j in range(lanes):
            factor = shrink * overlap[j] / square[j]
            explained = factor * shrink * overlap[j]
            is_better = explained > best[j]
            best[j] = explained if is_better else best[j]
            scale[j] = plain[j] * factor if is_better else scale[j]
            zero[j] = point[j] if is_better else zero[j]


@inlined
def encode(tile, block, lanes, scale, zero, top, bits, words, errors, norms):
    """Pack each four codes into a word. The sums are in units of the scale, so none overflows."""
    inverse, base = on_stack(256), F(1 << bits)
    for j in range(lanes):
        inverse[j], errors[j], norms[j] = F(1) / scale[j], F(0), F(0)
    for word in range(block // 4):
        for j in range(lanes):
            error, norm, even, odd = errors[j], norms[j], F(0), F(0)
            for i in range(4):
                value = tile[(4 * word + i) * PITCH + j] * inverse[j]
                step = np.rint(clamp(value, -zero[j], top - zero[j]))
                error, norm = fused(value - step, value - step, error), fused(value, value, norm)
                code = (step + zero[j]) * (base if i % 2 else F(1))
                even, odd = (even + code, odd) if i < 2 else (even, odd + code)
            errors[j], norms[j] = error, norm
            words[word * PITCH + j] = whole(even) | whole(odd) << U(2 * bits)


@inlined
def store(codes, words, first, blocks, lanes, block, bits):
    """Eight bytes at a time: the smallest block has as many."""
    longs, count = as_pointer(codes, np.uint64), block * bits // 64
    for j in range(lanes):
        for k in range(count):
            if bits == 4:
                low = words[4 * k * PITCH + j] | words[(4 * k + 1) * PITCH + j] << U(16)
                high = words[(4 * k + 2) * PITCH + j] | words[(4 * k + 3) * PITCH + j] << U(16)
            else:
                low, high = words[2 * k * PITCH + j], words[(2 * k + 1) * PITCH + j]
            longs[(first + j * blocks) * count + k] = np.uint64(low) | np.uint64(high) << np.uint64(
                32
            )


@inlined
def take_halves(words, halves, block, lanes, shift):
    """Make words of 4-bit codes from the high or the low halves of 8-bit ones."""
    for word in range(block // 4):
        for j in range(lanes):
            spread = U(words[word * PITCH + j] >> U(shift)) & U(0x0F0F0F0F)
            pairs = U(spread | spread >> U(4)) & U(0x00FF00FF)
            halves[word * PITCH + j] = U(pairs | pairs >> U(8)) & U(0xFFFF)


_FLOATS, _INTEGER = types.CPointer(types.float32), types.int64
_OUTPUTS = (
    types.CPointer(types.uint8),
    types.CPointer(types.uint8),
    _FLOATS,
    types.CPointer(types.uint8),
)


@numba.cfunc(
    types.void(_FLOATS, _FLOATS, *_OUTPUTS, types.CPointer(types.float64), *[_INTEGER] * 9),
    error_model="numpy",
)
def quantize(
    source, importance, codes, low_codes, scales, zeros, totals,
    rows, columns, axis, source_type, scale_type, bits, block, symmetric, in_halves,
):  # fmt: skip
    """Blocks run along `axis`. Each result has a row for each index of the other axis.

    `totals` gets the sums of the squared errors and values, and the least and greatest value.
    """
    inner, outer = (columns, rows) if axis else (rows, columns)
    blocks, top, width = -(-inner // block), F((1 << bits) - 1), 32 if axis else LANES
    tile, words = on_stack(256 * 272), as_pointer(on_stack(64 * 272), U)
    low, high, scale, zero = on_stack(256), on_stack(256), on_stack(256), on_stack(256)
    errors, norms, strips = on_stack(256), on_stack(256), -(-outer // width)
    error, norm = as_pointer(on_stack(512), np.float64), as_pointer(on_stack(512), np.float64)
    least, most, weights = on_stack(256), on_stack(256), on_stack(256)
    halves = as_pointer(source, np.uint16)
    for j in range(LANES):
        error[j] = norm[j] = least[j] = most[j] = 0
    for number in range(blocks * strips):  # In the order in which the source lies in memory.
        band = number % blocks if axis else number // strips
        first = (number // blocks if axis else number % strips) * width
        depth, lanes = min(block, inner - band * block), min(width, outer - first)
        start = first * columns + band * block if axis else band * block * columns + first
        if source_type == FLOAT:
            load(tile, as_pointer(source, U), from_float32, start, depth, lanes, columns, axis)
        elif source_type == FLOAT16:
            load(tile, halves, from_float16, start, depth, lanes, columns, axis)
        else:
            load(tile, halves, from_bfloat16, start, depth, lanes, columns, axis)
        for index in range(depth * PITCH, block * PITCH):
            tile[index] = 0
        measure(tile, block, lanes, low, high)
        for j in range(lanes):
            reach = max(high[j] / (top * F(0.5) - F(0.5)), -low[j] / (top * F(0.5) + F(0.5)))
            scale[j] = storable(reach if symmetric else high[j] / top - low[j] / top, scale_type)
            zero[j] = zero_point(low[j], high[j], scale[j], top, symmetric)
        if bits == 4:  # With 255 steps there is nothing to gain.
            for i in range(block):
                weights[i] = importance[band * block + i]
            search(tile, block, lanes, low, high, weights, top, symmetric, scale, zero)
            for j in range(lanes):
                scale[j] = storable(scale[j], scale_type)
        encode(tile, block, lanes, scale, zero, top, bits, words, errors, norms)
        if in_halves:
            take_halves(words, as_pointer(tile, U), block, lanes, 4)
            store(codes, as_pointer(tile, U), first * blocks + band, blocks, lanes, block, 4)
            take_halves(words, as_pointer(tile, U), block, lanes, 0)
            store(low_codes, as_pointer(tile, U), first * blocks + band, blocks, lanes, block, 4)
        else:
            store(codes, words, first * blocks + band, blocks, lanes, block, bits)
        for j in range(lanes):
            at = (first + j) * blocks + band
            # A scale of 0, so that no runtime leaves a rounding error in a block of zeros.
            scales[at], zeros[at] = scale[j] if low[j] < high[j] else F(0), np.uint8(zero[j])
        for j in range(lanes):
            unit = np.float64(scale[j]) ** 2
            error[j], norm[j] = error[j] + unit * errors[j], norm[j] + unit * norms[j]
            least[j], most[j] = (
                clamp(low[j], F(-np.inf), least[j]),
                clamp(high[j], most[j], F(np.inf)),
            )
    for j in range(LANES):
        totals[0], totals[1] = totals[0] + error[j], totals[1] + norm[j]
        totals[2], totals[3] = min(totals[2], least[j]), max(totals[3], most[j])

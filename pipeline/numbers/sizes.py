"""Byte sizes as people type and read them."""

import re
from fractions import Fraction

from convert_large.pipeline.errors import SettingsError

KIB, MIB, GIB = 2**10, 2**20, 2**30
PAGE = 4 * KIB

Size = int | str
"""A number of bytes, or text such as "5GB", "500MiB" or "1.5 gb"."""

_SIZE = re.compile(r"(\d[\d_]{0,30}(?<!_)(?:\.\d{0,30})?|\.\d{1,30})\s*([kmgt]?)(i?b?)", re.I)


def parse_size(size: Size, what: str, *, minimum: int = 0) -> int:
    """Return a size in bytes. `what` names the setting in errors."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match or (not match[2] and "i" in match[3].lower()):
        raise SettingsError(
            f"{what} {size!r} is not a size. Write it like 5GB, 500MiB, 1.5 GB or 1024."
        )
    number, prefix, unit = match[1], match[2].upper(), match[3].lower()
    if prefix and not unit:
        raise SettingsError(
            f"{what} {size!r} is ambiguous. Write {number}{prefix}B for powers of 1000 "
            f"or {number}{prefix}iB for powers of 1024."
        )
    scale = (1024 if "i" in unit else 1000) ** ("KMGT".index(prefix) + 1) if prefix else 1
    exact = Fraction(number.replace("_", "")) * scale
    if not prefix and exact.denominator > 1:
        raise SettingsError(f"{what} {size!r} is not a whole number of bytes. Is a unit missing?")
    if exact < minimum:
        raise SettingsError(f"{what} must be at least {format_size(minimum)}, not {size!r}.")
    return int(exact)


def format_size(size: float) -> str:
    """Return a size in decimal units, as disks are sold and model hubs list files."""
    if size < 1000:
        return f"{size:.0f} byte" + ("" if size == 1 else "s")
    for unit in ("kB", "MB", "GB", "TB"):
        size /= 1000
        if size < 999.95:
            return f"{size:.1f} {unit}"
    return f"{size / 1000:.3g} PB"


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple

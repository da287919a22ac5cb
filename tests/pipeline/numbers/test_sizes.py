import pytest

from convert_large import SettingsError
from convert_large.pipeline.numbers.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("5GB", 5_000_000_000), ("500MiB", 500 * 2**20), ("1.5 gb", 1_500_000_000), ("1024", 1024),
        (4096, 4096), (" 2\u00a0KiB ", 2048), ("1_000_000", 10**6), (".5TB", 5 * 10**11),
        ("4Gi", 4 * 2**30), ("7 B", 7), ("1.1GB", 1_100_000_000), (2e9, 2 * 10**9),
    ],
)  # fmt: skip
def test_sizes_are_read_as_people_type_them(text, size):
    assert parse_size(text, "size") == size


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("5G", "ambiguous"), ("1,5GB", "not a size"), ("-1", "not a size"), ("", "not a size"),
        ("1.5", "whole number"), ("GB", "not a size"), ("5 iB", "not a size"), ("0", "at least"),
        ("9" * 5000, "not a size"), (True, "not a size"),
    ],
)  # fmt: skip
def test_doubtful_sizes_are_refused_with_the_cause(text, cause):
    with pytest.raises(SettingsError, match=cause):
        parse_size(text, "size", minimum=1)


def test_sizes_are_shown_in_decimal_units():
    shown = [format_size(size) for size in (1, 999, 1000, 999_960, 282_200_000_000)]
    assert shown == ["1 byte", "999 bytes", "1.0 kB", "1.0 MB", "282.2 GB"]

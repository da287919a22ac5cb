#!/usr/bin/env python3
"""A resumable batch: `batch.py SOURCE... OUT`. Stop it at any time, and run it again."""

import asyncio
import sys

from convert_large import convert_batch


async def main(*paths):
    batch = await convert_batch(paths[:-1], paths[-1], max_shard_size="2GB")
    for item in batch.models:
        if item.report:
            print(f"{str(item.target)!r}: read {item.report.effort.bytes_read} bytes")
    for item in batch.failed:
        print(f"{str(item.source)!r} failed: {item.error!r}")
    return 0 if batch.ok else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])))

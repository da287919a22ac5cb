#!/usr/bin/env python3
"""A custom stage that prunes tiny weights: `stage.py MODEL OUT`."""

import asyncio
import sys

from convert_large.pipeline import Map, Pipeline
from convert_large.stages import Clip, Loader, Split, Writer

THRESHOLD = 1e-3


def prune(chunk):
    tiny = abs(chunk.values) < THRESHOLD
    if tiny.any():
        chunk.report("pruned", tiny.sum(), abs(chunk.values[tiny]).max())
        chunk.values[tiny] = 0


async def main(source, out):
    # With an identity, an interrupted run resumes. With no concurrency limit, every core helps.
    stage = Map(prune, identity={"threshold": THRESHOLD}, concurrency=None)
    report = await Pipeline(Loader(source), Clip(), stage, Split(), Writer(out)).run()
    print("pruned", sum(f.count for f in report.changed if f.action == "pruned"), "values")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

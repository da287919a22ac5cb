#!/usr/bin/env python3
"""A custom async sink that packs all tensors into one file: `sink.py MODEL FILE`."""

import asyncio
import json
import sys

import aiofiles

from convert_large.pipeline import Pipeline, Sink
from convert_large.stages import Clip, Loader


class Pack(Sink):
    """Chunks come one at a time and in order, and a slow sink slows the Loader."""

    def __init__(self, path):
        self.path, self.file, self.offsets = path, None, {}

    async def start(self, run):
        self.file = await aiofiles.open(self.path, "wb")

    async def process(self, chunk):
        if chunk.start == 0:
            self.offsets[chunk.tensor.name] = await self.file.tell()
        await self.file.write(chunk.data)

    async def finish(self, run):
        async with aiofiles.open(f"{self.path}.json", "w") as index:
            await index.write(json.dumps(self.offsets))

    async def close(self):
        if self.file:
            await self.file.close()


if __name__ == "__main__":
    source, path = sys.argv[1:]
    asyncio.run(Pipeline(Loader(source), Clip(), Pack(path)).run())

"""deviced. Its arguments are "blocking" or "asyncio", and "same-host" or "tcp"."""

import asyncio
import sys

from course import ONES, done, run_course

import deviced


class Contestant:
    def __init__(self, stream):
        self.stream = stream
        self.ones = stream.upload(ONES)

    async def queued(self, count):
        total = self.ones
        for step in range(count):
            total = self.stream.run("add", total, self.ones)
            if step % 100 == 0:  # As the manual advises for long loops under asyncio.
                await done(self.stream.drain())
        return await done(self.stream.download(total))

    def round_trip(self):
        return self.stream.download(self.stream.run("add", self.ones, self.ones))

    def upload(self, array):
        self.held = self.stream.upload(array)
        return self.stream.sync()

    def download(self):
        return self.stream.download(self.held)


async def main(interface, route):
    flags = {"listen": "127.0.0.1:0", "admin_token": "benchmark"} if route == "tcp" else {}
    with deviced.local_server(**flags) as address:
        connect = deviced.aio.connect if interface == "asyncio" else deviced.connect
        client = await done(connect(address, token="benchmark"))
        executor = await done(client.get_or_create_executor("cpu:0"))
        await run_course(Contestant(executor.create_stream()))
        await done(client.close())


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

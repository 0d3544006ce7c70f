"""Lets one test drive the blocking client and the asyncio one."""

import inspect


async def outcome(value):
    return await value if inspect.isawaitable(value) else value

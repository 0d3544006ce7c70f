"""The objects that users hold. Each is written once, for the blocking client and for asyncio."""

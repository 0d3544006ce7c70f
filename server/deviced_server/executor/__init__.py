"""The executor process, and the server's link to it.

The server imports `process` and `link`. Everything else here runs in the child, from `__main__`.
"""

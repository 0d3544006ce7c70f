"""The executor process, and the server's link to it.

The server imports `process`, `link`, `replies` and `chunk_mover`, and both sides `frames` and
`staging`. Everything else runs in the child, from `__main__`.
"""

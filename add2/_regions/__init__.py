"""`fuse(module, replay=True)`: finds the parts of a model that can be replayed, and their traces.

A region is a module whose calls are traced by Dynamo, compared with the real Python, and then given
to add2/_replay/. docs/replay.md leads through the files.
"""

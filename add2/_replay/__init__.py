"""Replays one of Dynamo's graphs as CUDA graphs, forward and backward.

The torch.compile back end and `fuse(module, replay=True)` both call `replayed.Replayed`.
docs/replay.md leads through the files.
"""

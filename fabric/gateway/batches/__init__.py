"""Runs the batches of /v1/batches.

`scheduler` claims a batch under a `lease`, and starts a `run` of it. That checks the `lines` of the input
(`validation`), makes `jobs` of them (`execution`), saves their results in `parts`, and joins those into two
files. A run may die at any moment: the next begins at the last part that Redis counts.
"""

"""Runs a language model for the analyses.

`Model.session` chooses one of two engines, `hooks` or `fused`, which share the interface `base.Engine`. An analysis
describes each sequence to run as a `Row`. The engine groups the rows into batches, and returns a `Run` or scores for
each. A row can resume an earlier run, so that only what its patches can change is computed again.
"""

"""Fast numerical kernels.

`products` multiplies by a model's weights, however they are stored, and `linear` makes such products differentiable.
`onednn` is the only module that uses oneDNN's private operators. `elementwise` has the rest.
"""

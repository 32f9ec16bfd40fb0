"""Keeps arithmetic in float32, whatever the weights' dtype and PyTorch's settings are.

A patch moves a metric by a few hundredths, and half precision rounds it by more than that. `widening` makes a model's
own code compute in float32, with the constants from `buffers`. `settings` turns off TF32 and autocast.
"""

"""Convolution and pooling of known sizes as vector IR, by the plans of `fad.schedule.cpu.sliding`."""

from fad.backends.cpu.sliding import convolution, pooling

ROUTINES = {
    "convolution": convolution.emit,
    "max_pool": pooling.emit,
    "pool_sum": pooling.emit,
    "pool_spread": pooling.emit,
}

"""Convolution and pooling of known sizes as vector IR, by the plans of `fad.schedule.cpu.sliding`."""

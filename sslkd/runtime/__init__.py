"""Devices, precision, CUDA graphs and data-parallel ranks."""

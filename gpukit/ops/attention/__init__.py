"""Attention: fused on the tensor cores, or composed of other ops' kernels."""

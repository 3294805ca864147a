"""Fused attention on the tensor cores."""

"""Masked softmax along the last axis."""

"""The device code of attention's backward pass."""

"""The C side of libcuda and libcudart, which hands each call to Python."""

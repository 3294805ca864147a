"""The BLAS rank-one update."""

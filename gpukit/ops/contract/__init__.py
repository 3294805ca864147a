"""The contraction engine: y[...] = add over k of mul(a[...], b[...]), for any axes and semiring."""

"""Every case, by name."""

import zlib

import numpy as np

CASES = {}


def case(name, *args, **kwargs):
    """Register function(rng, *args, **kwargs) -> Launch. The seed comes from the name."""

    def register(function):
        CASES[name] = lambda: function(np.random.default_rng(zlib.crc32(name.encode())), *args, **kwargs)
        return function

    return register

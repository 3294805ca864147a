"""A PTX simulator in NumPy, with a sanitizer and counters. `launch.simulate` is the way in."""

"""`gpukit sanitize`: runs an unchanged program with the simulator as its GPU. `session.py` is the way in."""

"""CUDA's driver and runtime APIs, on the simulator.

A method whose name starts with `cu` is the call of that name. It gets each argument as an unsigned integer, and a
`dim3` as three. Work is done as it is queued, but a fault shows only once the host has waited, as on a GPU.
"""

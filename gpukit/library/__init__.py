"""What lies between the functions of `gpukit.api` and the backends. Nothing here is public."""

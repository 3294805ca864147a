"""The command line, and the only part of gpukit that prints."""

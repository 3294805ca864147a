"""First on the PYTHONPATH of the program, so that each Python process runs its sitecustomize."""

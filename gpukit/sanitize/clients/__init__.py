"""Adapts Python packages to the simulated GPU. `site/sitecustomize.py` calls each `adapt` after its package loads.

Most need only to hand the driver PTX, where they would have given it a cubin.
"""

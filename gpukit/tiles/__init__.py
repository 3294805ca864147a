"""Reusable device code, written on the builder."""

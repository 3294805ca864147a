"""Transposes and permutes: one planner, since each is a copy between two strided views."""

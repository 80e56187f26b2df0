"""Tiles, packing and schedules, in plain Python: no torch and no Triton."""

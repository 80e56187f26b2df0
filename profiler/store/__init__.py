"""The store of winners: what was measured once, kept for every later process."""

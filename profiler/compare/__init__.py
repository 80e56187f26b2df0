"""Two runs side by side: what got faster, slower or wrong."""

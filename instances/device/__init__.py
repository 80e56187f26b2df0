"""The pieces of device code that kernel families share."""

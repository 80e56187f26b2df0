"""The command line: parse, validate, run, print. Nothing here imports torch."""

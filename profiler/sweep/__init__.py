"""A list of problems, from the options to the files. The command and `profile` both call it."""

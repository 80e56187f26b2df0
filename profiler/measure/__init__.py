"""Verifying and timing. What imports torch here runs only in a worker process."""

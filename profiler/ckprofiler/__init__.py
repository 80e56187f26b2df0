"""What ckprof shares with CK's ckProfiler: its operations, their arguments and its output lines."""

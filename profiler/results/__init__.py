"""The row that a measurement makes, and its CSV file."""

"""Results as files: writing and reading CSV, and JUnit."""

"""One problem on one device: search for the fastest instance, and make the rows."""

"""Choose instances by measurement: which ones win, and how few of them would do."""

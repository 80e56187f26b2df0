"""The processes that compile and measure, and the means of talking to them."""

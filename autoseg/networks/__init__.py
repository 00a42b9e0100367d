"""Networks, rebuilt from a name and plain arguments."""

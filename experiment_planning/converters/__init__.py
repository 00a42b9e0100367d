"""From scans as they were downloaded or exported to a raw data set."""

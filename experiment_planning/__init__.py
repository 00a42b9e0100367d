"""From raw scans to a plan and a cache."""

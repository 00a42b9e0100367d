"""Raw data sets and the workspace."""

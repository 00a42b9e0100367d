"""Self-configuring segmentation of CT and MR scans."""

__version__ = "0.1.0"

"""The training step and the loop around it. Nothing here knows a particular method."""

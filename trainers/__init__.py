"""The training loop and one small module a method."""

"""One small module a method."""

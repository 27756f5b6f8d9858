"""The documented import paths for custom losses and for streaming."""

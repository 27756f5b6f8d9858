"""The stage table, each method's steps, and the presets."""

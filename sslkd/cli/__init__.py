"""Commands: each parses its arguments and makes one library call."""

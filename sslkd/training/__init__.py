"""The trainer for every network: data, criteria, optimizer and checkpoints."""

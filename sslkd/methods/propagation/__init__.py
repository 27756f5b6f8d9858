"""Graph-based label propagation (Liu and Kirchhoff, 2013)."""

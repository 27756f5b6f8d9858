"""Linear feature transforms."""

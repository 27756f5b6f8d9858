"""Data directories, class tables, labels, splits and posterior archives."""

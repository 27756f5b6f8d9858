"""Acoustic features, with Kaldi's options and values."""

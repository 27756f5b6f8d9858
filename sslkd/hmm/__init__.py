"""Monophone GMM-HMMs: training, alignment and segment scores."""

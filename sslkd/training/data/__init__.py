"""Training data: from tables on disk to augmented batches on the device."""

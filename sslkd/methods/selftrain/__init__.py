"""Self-training on word hypotheses: confidence estimation, selection and targets."""

"""HMM posteriors and Fisher scores of phone segments."""

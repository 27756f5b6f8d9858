"""Semi-supervised methods other than distillation."""

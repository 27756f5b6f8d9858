"""Frame accuracy and error rates."""

"""What the estimator and the jobs share: one fitted value, and one way to change or apply it."""

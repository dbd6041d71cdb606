"""Cases drawn from a seed, to find what the fixed workloads leave slow."""

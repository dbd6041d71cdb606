"""Times streampca beside its peers and the hardware limit.

`python -m benchmarks` runs fixed workloads against their targets, and `python -m benchmarks.sweep`
runs cases drawn from a seed.
"""

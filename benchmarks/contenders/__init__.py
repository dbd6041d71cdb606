"""The work that is timed.

Each contender imports its own libraries, so that no process holds memory for another's.
"""

"""The report: its numbers, its figures and its page."""

"""Judging new rows, and learning from the sound ones. In reading order, the files are:

ledger.py       what a monitor knows: its batches, and what is usual
intake.py       opening the sources that a run has to look at; moves.py follows them elsewhere
arrivals.py     which rows are new or corrected, and how they are cut into batches
gates.py        why a batch may fail, from what report/watching.py saw of it
drift.py        the gate that looks across batches
baseline.py     a first model, from rows of which some may be far out
calibration.py  limits from rows that were judged before they were learned
learning.py     a summary for each batch, and the model that they come to
flagged.py      the table of flagged rows
adoption.py     beginning with a model that was fitted otherwise
folder.py       the files, and the order of writes that makes a run safe to kill
"""

"""Arrays in, arrays out. docs/algorithm.md has the method; in reading order, the files are:

prepare.py      what a block goes through first: selection, weights, gaps, scaling
summarize.py    from a block to its summary
summary.py      weight, mean and scatter, and the law by which two merge
solvers/        covariance, svd and krylov: how each holds the scatter and decomposes it
spectrum.py     from a summary to its leading eigenpairs, with their errors
model.py        the frozen model
scoring.py      from a block and a model to scores and errors
kernels/        the arithmetic on each kind of block, with every trick for speed
"""

"""The leading components of wide data, by block Krylov iteration: one product a pass."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from streampca.core import linalg
from streampca.core.accuracy import allowed_errors
from streampca.core.counting import check_solvable, component_count
from streampca.core.forms import Product, Spectrum
from streampca.core.options import Options
from streampca.core.summary import Summary
from streampca.core.sums import ROUNDING
from streampca.errors import InputError

log = logging.getLogger("streampca")

MAX_PASSES = 100
# A direction that the start lacks needs this many products to show itself.
_MIN_PASSES = 3


class Outgrown(InputError):
    """The share of variance needs more components than the basis may hold."""


def block_size(count: int) -> int:
    """Rows multiplied in each pass. The spare ones widen the gap that convergence feeds on."""
    return (count + max(count // 2, 20) + 15) // 16 * 16  # BLAS is fastest at multiples of 16.


def iterate(
    multiply: Callable[[np.ndarray, str], Summary],
    start: np.ndarray,
    scaling: np.ndarray,
    precision: str,
    capacity: int,
    options: Options,
) -> Summary:
    """Iterate until the tolerance or the pass limit is reached.

    `multiply(probe, precision)` makes one pass over the data. `start` holds rough components,
    `scaling` is a guess at the summary's, and the basis never exceeds `capacity` rows.
    """
    random = np.random.default_rng(options.random_state or 0)
    width = len(scaling)
    size = block_size(options.count or max(len(start), 1))
    # Random rows reach whatever the rough components miss.
    start = start[: size - 8]
    block = np.vstack([start, random.standard_normal((size - len(start), width))])
    # The basis and its products grow in place. Pages that are never reached cost nothing.
    store, held = np.empty((2, min(capacity, width), width)), 0
    for number in range(1, MAX_PASSES + 1):
        block = _extension(store[0, :held], block, scaling > 0, random)
        # Scaled to at most 1, so that a standardised tiny column cannot overflow float32.
        unit = scaling.max() or 1.0
        summary = multiply((block * (scaling / unit)).astype(precision, order="F"), precision)
        check_solvable(summary, options)
        image = np.float64(unit) * _image(summary, options)
        if not np.allclose(scaling, actual := summary.scaling(options), rtol=1e-4, atol=0):
            block, scaling = image * actual, actual  # The pass still served as a power step.
            held = 0
            continue
        if not scaling.any():
            return replace(summary, form=Spectrum(np.zeros(0), np.zeros((0, width)), np.zeros(0)))
        # The first full pass fixes the scaling, so that every product is of one matrix.
        store[0, held : held + len(block)] = block
        np.multiply(image, scaling, out=store[1, held : held + len(block)])
        basis, images = store[:, : (held := held + len(block))]

        squares, mix, noise = _ritz_pairs(basis, images, precision, options.count or size)
        room = int((scaling > 0).sum())
        k = min(component_count(squares[:size], summary, options), room)
        size = min(max(size, block_size(min(k, 2 * size))), room)
        if 2 * size > capacity < room:
            raise Outgrown(
                f"`n_components={options.n_components!r}` needs over {min(k, len(squares))} "
                "components, more than fit in `memory`. Give a count, a lower share or more memory."
            )
        block = mix[:size] @ images
        block -= (block @ basis.T) @ basis
        residuals = np.sqrt(np.einsum("ij,ij->i", block, block))
        top = squares[: len(block)]
        errors = linalg.sorted_errors(top, _ritz_errors(top, residuals) + noise[: len(top)])

        allowed = allowed_errors(top, summary, options)[:k]
        tol, floor = options.tolerance(summary.coarse)
        small = (
            residuals <= np.sqrt(tol) * top / 2 + floor * np.sqrt(top[0] * top) + floor**2 * top[0]
        )
        done = k <= len(top) and small[:k].all() and (errors[:k] <= allowed).all()
        log.info("After pass %d, %d of %d components have converged.", number, small[:k].sum(), k)
        if (done and (number >= _MIN_PASSES or len(basis) >= room)) or number == MAX_PASSES:
            break
        if (noise[: len(allowed)] > allowed / 2).any() or len(basis) >= room:
            # Rounding is in the way. Products of the separated components round far less.
            block, precision, held = mix[:size] @ basis, "float64", 0
        elif len(basis) + size > capacity < room:
            held = max(size, (capacity - size) // 2)
            for part in (basis, images):
                part[:held] = mix[:held] @ part
    k = min(k, len(top))
    # A standardised fit ran under the first pass's scaling, which rounding sets apart a little.
    drift = 2 * np.abs(np.divide(actual, scaling, out=np.ones(width), where=scaling > 0) - 1).max()
    form = Spectrum(top[: summary.rank], mix[:k] @ basis, errors[:k] + drift * top[:k])
    return replace(summary, form=form)


def _image(summary: Summary, options: Options) -> np.ndarray:
    assert isinstance(summary.form, Product)
    if options.center:
        return summary.form.values
    mean = summary.mean
    return summary.form.values + summary.weight * np.outer(summary.form.probe @ mean, mean)


def _ritz_pairs(
    basis: np.ndarray, images: np.ndarray, precision: str, wanted: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The best eigenvalues within the basis, their vectors' coefficients, and their rounding."""
    small = basis @ images.T
    # A product's rounding grows with its size, so take each entry from the smaller of its two.
    sizes = np.maximum(small.diagonal(), 0)
    small = np.where(sizes[None, :] < sizes[:, None], small, small.T)
    small = np.triu(small) + np.triu(small, 1).T
    unit = ROUNDING[precision]
    squares, mix = linalg.eigen(small, len)
    solver_error = linalg.EIGEN_ERROR * squares[0]
    if precision == "float64" and squares[:wanted][-1] < 1e-5 * squares[0]:
        # An eigensolver's error is a share of the largest value, which would drown these.
        _, values, mix = np.linalg.svd(linalg.matrix_root(small, (1e3 * unit) ** 2 * squares[0])[0])
        squares, solver_error = values**2, linalg.singular_error(values**2)
    touched = np.sqrt(squares[0] * (mix**2 @ sizes))
    return squares, mix, solver_error + unit / 3 * squares + unit / 50 * touched


def _ritz_errors(squares: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Twice the usual estimate: the residual, or its square over the gap to the block's end."""
    gaps = np.maximum(squares - (squares[-1] + residuals[-1]), residuals)
    return np.divide(2 * residuals, gaps, out=np.zeros_like(gaps), where=gaps > 0) * residuals


def _extension(
    basis: np.ndarray, block: np.ndarray, live: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Orthonormal rows that add `block` to the basis, in order, and are zero where not `live`."""
    block = block[: max(int(live.sum()) - len(basis), 1)] * live
    norms = np.sqrt(np.einsum("ij,ij->i", block, block))
    block /= np.where(norms > 0, norms, 1)[:, None]
    for _ in range(4):
        block -= (block @ basis.T) @ basis
        gram = block @ block.T
        # The tiny shift lets Cholesky pass a dependent row, which then stands out on the diagonal.
        factor = np.linalg.cholesky(gram + 1e-13 * np.eye(len(gram)))
        if np.abs(gram - np.eye(len(gram))).max() < 1e-3:
            return np.linalg.inv(np.linalg.cholesky(gram)) @ block
        block = np.linalg.inv(factor) @ block
        if (spent := np.einsum("ij,ij->i", block, block) < 1e-6).any():
            fresh = random.standard_normal((int(spent.sum()), len(live))) * live
            block[spent] = fresh / np.sqrt(max(live.sum(), 1))
    return linalg.orthonormal(np.vstack([basis, block]))[len(basis) :]

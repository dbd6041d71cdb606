"""Putting a model's results where scanpy looks for those of its own PCA."""

from __future__ import annotations

from typing import Any

import numpy as np

from streampca.errors import InputError
from streampca.fitted.fit import Fit
from streampca.fitted.inputs import open_scores
from streampca.sources.alignment import align
from streampca.sources.axes import Axes, Coordinate


def stored_scores(scores: Any, fit: Fit, cells: Any) -> np.ndarray:
    """Those that a job wrote, for the cells with these names."""
    rows = open_scores(scores, fit.model, slice(None))
    wanted = Axes.of_index("obs", cells)
    texts = [each.values for each in rows.samples.coords.values() if each.values.dtype.kind == "U"]
    names = max(
        texts, key=lambda each: np.isin(wanted.coords["obs"].values, each).sum(), default=None
    )
    if names is None and rows.shape[0] != len(cells):
        raise InputError(
            f"{rows.name} has {rows.shape[0]:,} rows without names, and the AnnData has "
            f"{len(cells):,} cells. Give the cells that were scored."
        )
    own = Axes.plain("obs", len(cells)) if names is None else Axes.of_index("obs", names)
    positions = align(own, wanted, rows.name, "the AnnData")
    values = rows.read(0, 0, rows.shape[0])
    return values if positions is None else values[positions]


def put_into(adata: Any, fit: Fit, scores: np.ndarray) -> None:
    """Genes that the model lacks have loadings of 0, as those that scanpy's mask leaves out."""
    shown, names = fit.model.shown, fit.layout.features.names
    loadings = shown.components.T
    genes = Coordinate.of(["var"], adata.var_names).values
    if names is not None and not np.array_equal(names, genes):
        places = {name: at for at, name in enumerate(names.tolist())}
        found = np.array([places.get(gene, -1) for gene in genes.tolist()])
        if len(places) < len(names) or (found < 0).all():
            raise InputError(
                "The AnnData's var_names are not the model's, or repeat. Give it the genes of the "
                "data that was fitted."
            )
        loadings = np.where(found[:, None] < 0, 0, loadings[found])
    if len(loadings) != len(genes):
        raise InputError(
            f"The model has {len(loadings):,} features without names, and the AnnData has "
            f"{len(genes):,} genes. Give the genes that were fitted."
        )
    adata.varm["PCs"] = loadings.copy()
    adata.obsm["X_pca"] = scores
    adata.uns["pca"] = {
        "params": {"zero_center": fit.model.center},
        "variance": shown.variances.copy(),
        "variance_ratio": shown.variances / (fit.model.total_variance or 1),
    }

"""Compare streampca's results with those of scanpy, eofs, xeofs and faiss.

Each comparison takes a file, or else generates its data.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import streampca
from benchmarks import formats, tables
from benchmarks.dataset import Dataset
from streampca import IncrementalPCA, jobs

Figures = Iterator[tuple[str, float]]

COUNTS = Dataset(3000, 1000, (1000, 1000), values="raw counts", layout="anndata")
FIELD = Dataset(200, 3200, (50, 3200), layout="grid")
DOCUMENTS = Dataset(30_000, 256, (10_000, 256), layout="documents")
NEIGHBOURS = 10


def difference(ours: object, theirs: object) -> float:
    """The largest, as a share of their largest value. NaN must be in the same places."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))
    return np.nanmax(np.abs(ours - theirs)) / np.nanmax(np.abs(theirs))


def up_to_sign(ours: object, theirs: object) -> float:
    """The worst `difference` of a component. Components are along the first axis."""
    pairs = zip(np.asarray(ours), np.asarray(theirs), strict=True)
    return max(min(difference(a, b), difference(-a, b)) for a, b in pairs)


def single_cell(path: Path, scratch: Path, k: int = 30) -> Figures:
    """From raw counts to the graph of neighbours, with scanpy's exact solver in float64."""
    import anndata
    import scanpy as sc

    ours = anndata.read_zarr(path) if path.is_dir() else anndata.read_h5ad(path)
    theirs = anndata.AnnData(ours.X.astype(np.float64))
    sc.pp.normalize_total(theirs, target_sum=1e4)
    sc.pp.log1p(theirs)
    sc.pp.pca(theirs, n_comps=k, svd_solver="arpack", dtype="float64")

    jobs.run(path, scratch / "pca", n_components=k, preprocess=["total:1e4", "log1p"])
    streampca.load(scratch / "pca/model.npz").to_anndata(ours, scratch / "pca/scores.zarr")
    for name in ("variance", "variance_ratio"):
        yield f"scanpy: {name}", up_to_sign(ours.uns["pca"][name], theirs.uns["pca"][name])
    yield "scanpy: PCs", up_to_sign(ours.varm["PCs"].T, theirs.varm["PCs"].T)
    yield "scanpy: X_pca", up_to_sign(ours.obsm["X_pca"].T, theirs.obsm["X_pca"].T)

    for plot in (sc.pl.pca, sc.pl.pca_loadings, sc.pl.pca_variance_ratio):
        plot(ours, show=False)
    links = []
    for cells in (ours, theirs):
        sc.pp.neighbors(cells, transformer="sklearn")
        links.append(cells.obsp["distances"] > 0)
    yield "scanpy: share of neighbours", 1 - links[0].multiply(links[1]).sum() / links[1].sum()


def climate(path: Path, variable: str, k: int = 5) -> Figures:
    """Joint EOFs of a (time, latitude, longitude) field and its steps in time on a coarser grid."""
    import xarray as xr
    from eofs.multivariate.standard import MultivariateEof
    from eofs.standard import Eof
    from xeofs.single import EOF, EOFRotator

    field = xr.open_dataset(path)[variable].astype(np.float64).reset_coords(drop=True)
    time, lat, lon = field.dims
    change = field.diff(time)[:, ::2, ::2].rename({lat: "coarse_lat", lon: "coarse_lon"})
    both = xr.Dataset({"field": field[1:], "change": change})

    pca = IncrementalPCA(k).fit(both)
    ours, theirs = pca.to_xarray(), MultivariateEof([each.to_numpy() for each in both.values()])
    yield "eofs, joint: variances", up_to_sign(ours.explained_variance, theirs.eigenvalues(k))
    yield "eofs, joint: scores", up_to_sign(pca.transform(both).T, theirs.pcs(npcs=k).T)
    for name, maps in (
        ("components", theirs.eofs(neofs=k)),
        ("covariance_map", theirs.eofsAsCovariance(neofs=k)),
        ("correlation_map", theirs.eofsAsCorrelation(neofs=k)),
    ):
        found = [up_to_sign(ours[f"{name}_{v}"], m) for v, m in zip(both, maps, strict=True)]
        yield f"eofs, joint: {name}", max(found)
    yield "eofs, joint: North's errors", up_to_sign(ours.sampling_error, theirs.northTest(k))

    pca = IncrementalPCA(k, feature_weights="latitude").fit(field)
    weights = np.sqrt(np.cos(np.radians(field[lat].to_numpy().astype(np.float64))))
    ours, theirs = pca.to_xarray(), Eof(field.to_numpy(), weights=weights[:, None])
    for name, maps in (
        ("components", theirs.eofs(neofs=k)),
        ("covariance_map", theirs.eofsAsCovariance(neofs=k)),
        ("correlation_map", theirs.eofsAsCorrelation(neofs=k)),
    ):
        yield f"eofs, latitude weights: {name}", up_to_sign(ours[name], maps)

    pca = IncrementalPCA(k).fit(field).rotated("varimax")
    unrotated = EOF(n_modes=k, solver="full").fit(field, dim=time)
    ours, theirs = pca.to_xarray(), EOFRotator(k, rtol=1e-14, max_iter=10_000).fit(unrotated)
    maps = theirs.components().reindex_like(field[0]).transpose("mode", ...)
    scores = theirs.scores().transpose("mode", ...)
    variances = theirs.explained_variance()
    yield "xeofs, varimax: variances", up_to_sign(ours.explained_variance, variances)
    yield "xeofs, varimax: components", up_to_sign(ours.components, maps)
    yield "xeofs, varimax: scores", up_to_sign(pca.transform(field).T, scores)


def search(path: Path, variable: str, index: str, scratch: Path, k: int = 32) -> Figures:
    """Query faiss over the stored scores, and over scikit-learn's PCA of the whole table."""
    import faiss
    import pandas as pd
    from sklearn.decomposition import PCA

    def nearest(ids: pd.Series, scores: np.ndarray, queries: np.ndarray) -> np.ndarray:
        flat = faiss.IndexFlatL2(k)
        flat.add(scores)
        return ids.to_numpy()[flat.search(queries, NEIGHBOURS)[1]]

    model, out = scratch / "model.npz", scratch / "scores.parquet"
    jobs.fit(path, model, n_components=k, variable=variable, index=index)
    jobs.project(path, model, out)
    table, stored = pd.read_parquet(path), pd.read_parquet(out)
    asked = table.sample(min(len(table), 1000), random_state=0)
    vectors, queries = (np.stack(each[variable]).astype(np.float64) for each in (table, asked))

    weight, bias = streampca.load(model).as_linear()
    ours = nearest(stored[index], np.stack(stored["scores"]), queries @ weight.T + bias)
    pca = PCA(k, svd_solver="full").fit(vectors)
    theirs = nearest(table[index], pca.transform(vectors), pca.transform(queries))
    yield "faiss: share of queries not their own first hit", np.mean(ours[:, 0] != asked[index])
    shared = [len({*a} & {*b}) for a, b in zip(ours, theirs, strict=True)]
    yield "faiss: share of the ten nearest ids", 1 - np.mean(shared) / NEIGHBOURS


def main() -> None:
    """Print each difference."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agreement", description=__doc__)
    add = parser.add_argument
    add("--counts", type=Path, help="AnnData with raw counts in X, as .h5ad or Zarr")
    add("--field", nargs=2, metavar=("PATH", "VARIABLE"), help="of time, latitude and longitude")
    add("--documents", nargs=3, metavar=("PATH", "VECTORS", "IDS"), help="Parquet, and two columns")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch, vectors = Path(folder), formats.VARIABLE
        counts = args.counts or formats.stored(COUNTS, scratch)
        field = args.field or (formats.stored(FIELD, scratch), vectors)
        documents = args.documents or (formats.stored(DOCUMENTS, scratch), vectors, formats.ID)
        figures = [*single_cell(counts, scratch), *climate(*field), *search(*documents, scratch)]
    print(tables.table(["result", "difference"], [[name, f"{x:.1g}"] for name, x in figures]))


if __name__ == "__main__":
    main()

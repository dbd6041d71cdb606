"""IncrementalPCA: the scikit-learn face."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import partial
from operator import attrgetter, is_
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from streampca.core import derived
from streampca.core.options import Options
from streampca.core.scoring import Scorer
from streampca.core.summary import Summary
from streampca.engine.machine import Resources
from streampca.errors import InputError
from streampca.fitted import patterns, single_cell, transform
from streampca.fitted.fit import Fit
from streampca.fitted.merging import Lineage, merged
from streampca.fitted.streaming import Streaming
from streampca.location import Location, PathLike
from streampca.storage import model_file

#: An array (NumPy, Zarr, Dask, xarray, h5py, SciPy sparse), a DataFrame, a path, a list of those,
#: or an iterator of chunks. Most of these libraries are optional, so their types cannot be named.
Data = Any

_OPTIONS = tuple(entry.name for entry in fields(Options))
# The options that take effect as soon as they are set.
_AT_ONCE = ("whiten", "rotation", "missing", "missing_values")
_parameters = attrgetter(*_OPTIONS, "memory", "device")
_scoring_parameters = attrgetter(*_AT_ONCE, "memory", "device")


class _NoResultYet(InputError, AttributeError):
    """So that `hasattr` and notebooks can look at a stream that has too few rows so far."""


class IncrementalPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """PCA from chunks, with the answer of a batch SVD in float64.

    `X` may be an array (NumPy, Zarr, Dask, xarray, h5py, SciPy sparse), a DataFrame, a path, a
    list of those, or an iterator of chunks. Input in memory gives NumPy results, and a tensor gives
    a tensor; Zarr, Dask and paths give lazy Dask arrays.

    Parameters
    ----------
    n_components : int, float in (0, 1), "mle" or None
        A count, the share of variance to keep, Minka's estimate, or all.
    whiten : bool
        Scale the scores to unit variance.
    center : bool
        Subtract each feature's mean.
    standardize : bool
        Divide each feature by its standard deviation; a constant one keeps scale 1.
    solver : {"auto", "covariance", "svd", "krylov"}
        "auto" takes the cheapest that keeps the tolerance.
    tol : float or None
        Relative tolerance on singular values: 1e-5 for float32 and narrower, else 1e-8.
    missing : {"error", "drop", "mean", "estimate"}
        What scattered NaN means. Features and rows that are all NaN are always left out.
    missing_values : number or list of numbers
        Codes that count as NaN.
    preprocess : list of "total:N", "l2", "log1p" and "sqrt"
        Steps on each whole row, before `columns`. New data goes through them too.
    sample_axes : int, str or a tuple of them
        The axes of N-d input that index rows. The others are features.
    columns, exclude : indices, a mask, names, or the name of a mask in the data
        Use only these features, and not those.
    feature_weights : array, dict by name, "latitude", or the name of weights in the data
        Multiplies the centred features.
    half_life : float or None
        A row's weight halves with this many later rows.
    rotation : "varimax" or None
        Rotate the components and the scores.
    memory : str, int or None
        The peak to plan for, such as "2GB". By default, half of the machine's.
    device : str, torch.device or None
        Where the dense products run, such as "cuda". By default, where the input is.
    batch_size, copy
        Accepted as in scikit-learn. Neither has any effect, and input is never modified.
    random_state : int
        Seeds the start of the "krylov" solver.

    Attributes
    ----------
    components_ : array of (components, features)
    explained_variance_, explained_variance_ratio_, singular_values_ : arrays of (components,)
    variance_error_ : array of (components,)
        How far each variance may be off.
    mean_, var_, scale_, feature_mask_ : arrays of (features,)
    covariance_ : array of (features, features)
    noise_variance_, missing_share_ : float
    n_components_, n_samples_seen_, n_features_in_ : int
    feature_names_in_ : array of str
    solver_ : str

    Notes
    -----
    `whiten`, `rotation`, `missing`, `missing_values`, `memory` and `device` take effect as soon as
    they are set. The other parameters do at the next `fit` or `partial_fit`.

    Examples
    --------
    >>> pca = IncrementalPCA(n_components=1)
    >>> for chunk in ([[0.0, 0.0], [1.0, 1.0]], [[2.0, 2.0]]):
    ...     _ = pca.partial_fit(chunk)
    >>> pca.explained_variance_.round(6)
    array([2.])
    """

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        whiten: bool = False,
        center: bool = True,
        standardize: bool = False,
        solver: str = "auto",
        tol: float | None = None,
        missing: str = "error",
        missing_values: Any = None,
        preprocess: Any = None,
        sample_axes: Any = 0,
        columns: Any = None,
        exclude: Any = None,
        feature_weights: Any = None,
        half_life: float | None = None,
        rotation: str | None = None,
        memory: str | int | None = None,
        device: Any = None,
        batch_size: int | None = None,
        copy: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.center = center
        self.standardize = standardize
        self.solver = solver
        self.tol = tol
        self.missing = missing
        self.missing_values = missing_values
        self.preprocess = preprocess
        self.sample_axes = sample_axes
        self.columns = columns
        self.exclude = exclude
        self.feature_weights = feature_weights
        self.half_life = half_life
        self.rotation = rotation
        self.memory = memory
        self.device = device
        self.batch_size = batch_size
        self.copy = copy
        self.random_state = random_state

    # Fitting

    def fit(self, X: Data, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit afresh.

        Parameters
        ----------
        X : array, frame, path, a list of those, or an iterator of chunks
        y : ignored
        sample_weight : array with one value for each row, or the name of a column, optional
            A row with weight w counts as w rows.

        Returns
        -------
        self

        Examples
        --------
        >>> IncrementalPCA(1).fit([[-1.0, 0.0], [1.0, 0.0]]).components_.round(6) + 0
        array([[1., 0.]])
        """
        return self._adopt(Streaming.fitted_to(X, sample_weight, self._options(), self._resources))

    def partial_fit(
        self,
        X: Data,
        y: object = None,
        sample_weight: ArrayLike | None = None,
        check_input: bool = True,
    ) -> Self:
        """Add a batch of any size. If it is refused, the estimator is as it was.

        Parameters
        ----------
        X : array, frame, path, a list of those, or an iterator of chunks
        y : ignored
        sample_weight : array with one value for each row, or the name of a column, optional
            A row with weight w counts as w rows.
        check_input : ignored
            Input is always checked.

        Returns
        -------
        self

        Examples
        --------
        >>> pca = IncrementalPCA(1).fit([[-1.0, 0.0], [0.0, 0.0], [1.0, 0.0]])
        >>> pca.partial_fit([[5.0, 0.0]]).n_samples_seen_
        4
        """
        if not self.__sklearn_is_fitted__():
            return self._adopt(
                Streaming.starting_with(X, sample_weight, self._options(), self._resources)
            )
        if self._given and all(map(is_, self._given, _parameters(self))):
            self._state.add(X, sample_weight)
            return self
        state = self._state.with_options(self._options(), self._resources)
        state.add(X, sample_weight)
        return self._adopt(state)

    def fit_transform(
        self, X: Data, y: object = None, sample_weight: ArrayLike | None = None
    ) -> Data:
        """Fit, then return the scores of the same data.

        Parameters
        ----------
        X : array, frame, path or a list of those
        y : ignored
        sample_weight : array with one value for each row, or the name of a column, optional
            A row with weight w counts as w rows.

        Returns
        -------
        array
            As from `transform`.

        Examples
        --------
        >>> IncrementalPCA(1).fit_transform([[-1.0, 0.0], [1.0, 0.0]]).ravel()
        array([-1.,  1.])
        """
        if isinstance(X, Iterator):
            raise InputError(
                "An iterator can be read only once. Call fit, then transform a new one."
            )
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def merge(self, other: IncrementalPCA) -> IncrementalPCA:
        """Combine with an estimator of other rows. No data is read.

        Parameters
        ----------
        other : IncrementalPCA
            Fitted to the same features, with the same options.

        Returns
        -------
        IncrementalPCA
            A new estimator of this one's rows followed by `other`'s.

        Examples
        --------
        >>> pca = IncrementalPCA(1).fit([[-1.0, 0.0], [0.0, 0.0], [1.0, 0.0]])
        >>> pca.merge(IncrementalPCA(1).fit([[3.0, 0.0], [4.0, 0.0]])).n_samples_seen_
        5
        """
        if not isinstance(other, IncrementalPCA):
            raise InputError(
                f"Only another IncrementalPCA can be merged, not {type(other).__name__}."
            )
        ours = self._streaming.with_options(self._options(), self._resources).fit
        theirs, names = other._streaming.fit, ("this estimator", "The other estimator")
        lineage = Lineage()
        lineage.admit(ours, names[0])
        lineage.admit(theirs, names[1])
        return clone(self)._adopt(Streaming(merged(ours, theirs, names), self._resources))

    def with_components(self, n_components: int | float | str | None) -> IncrementalPCA:
        """Keep another number of components. No data is read.

        Parameters
        ----------
        n_components : int, float in (0, 1), "mle" or None

        Returns
        -------
        IncrementalPCA
            A new estimator of the same rows.

        Examples
        --------
        >>> pca = IncrementalPCA(1).fit([[-2.0, 0.0], [2.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
        >>> pca.with_components(2).n_components_
        2
        """
        twin = clone(self).set_params(n_components=n_components)
        state = self._streaming
        recut = state.fit.recut(state.bound(twin._options()))
        return twin._adopt(Streaming(recut.checked(), self._resources))

    def rotated(self, rotation: str | None = "varimax") -> IncrementalPCA:
        """Rotate the components, so that each is large at few features. No data is read.

        The rotated scores are uncorrelated and give the same reconstructions. The rotated
        components have length 1, and are no longer orthogonal.

        Parameters
        ----------
        rotation : "varimax" or None

        Returns
        -------
        IncrementalPCA
            A new estimator of the same rows.

        Examples
        --------
        >>> pca = IncrementalPCA(2).fit(np.random.default_rng(0).normal(size=(50, 4)))
        >>> pca.rotated("varimax").components_.shape
        (2, 4)
        """
        twin = self.__copy__().set_params(rotation=rotation)
        twin._streaming.solved  # noqa: B018  (a bad value is refused now)
        return twin

    def save(self, path: PathLike) -> None:
        """Write the model to a file that `streampca.load` and the jobs read.

        Parameters
        ----------
        path : path or URL
            The .npz file to write.

        Examples
        --------
        >>> pca = IncrementalPCA(1).fit([[-1.0, 0.0], [0.0, 0.0], [1.0, 0.0]])
        >>> pca.save("model.npz")
        """
        location = Location.of(path)
        model_file.check_replaceable(location)
        model_file.save(self._fit, location)

    # Applying

    def transform(self, X: Data) -> Data:
        """Project rows onto the components.

        Parameters
        ----------
        X : array, frame, path, a list of those, or an iterator of chunks
            With the features of the training data.

        Returns
        -------
        array
            The scores: the sample axes, then one axis of components. NumPy for input in memory,
            lazy Dask for Zarr, Dask and paths, and a DataArray for xarray.

        Examples
        --------
        >>> pca = IncrementalPCA(1).fit([[-1.0, 0.0], [0.0, 0.0], [1.0, 0.0]])
        >>> pca.transform([[3.0, 4.0]])
        array([[3.]])
        """
        return transform.apply(self._streaming, X, Scorer.project)

    def inverse_transform(self, X: Data, components: ArrayLike | None = None) -> Data:
        """Turn scores back into data.

        Centring, standardising and feature weights are undone, and `preprocess` is not: the result
        is in the preprocessed space.

        Parameters
        ----------
        X : array, frame, path, a list of those, or an iterator of chunks
            Scores, with the components last.
        components : list of int, optional
            Use only these, counted from 0, as if the other scores were 0.

        Returns
        -------
        array
            In the shape of the training data. For joint variables, an xarray Dataset.

        Examples
        --------
        >>> pca = IncrementalPCA(1).fit([[-1.0, 0.0], [0.0, 0.0], [1.0, 0.0]])
        >>> pca.inverse_transform([[3.0]])
        array([[3., 0.]])
        """
        return transform.reconstruct(self._streaming, X, components)

    def reconstruction_error(self, X: Data) -> Data:
        """Each row's squared distance from its reconstruction, in the space that was fitted.

        Parameters
        ----------
        X : array, frame, path, a list of those, or an iterator of chunks
            With the features of the training data.

        Returns
        -------
        array with one value for each row

        Examples
        --------
        >>> pca = IncrementalPCA(1).fit([[-1.0, 0.0], [0.0, 0.0], [1.0, 0.0]])
        >>> pca.reconstruction_error([[3.0, 4.0]])
        array([16.])
        """
        return transform.apply(self._streaming, X, Scorer.errors)

    def hotelling_t2(self, X: Data) -> Data:
        """Each row's squared distance from the mean within the components, in deviations.

        Parameters
        ----------
        X : array, frame, path, a list of those, or an iterator of chunks
            With the features of the training data.

        Returns
        -------
        array with one value for each row

        Examples
        --------
        >>> pca = IncrementalPCA(1).fit([[-1.0, 0.0], [0.0, 0.0], [1.0, 0.0]])
        >>> pca.hotelling_t2([[3.0, 4.0]])
        array([9.])
        """
        return transform.apply(self._streaming, X, Scorer.t2)

    def score_samples(self, X: Data) -> Data:
        """Each row's log-likelihood under probabilistic PCA.

        Parameters
        ----------
        X : array, frame, path, a list of those, or an iterator of chunks
            With the features of the training data.

        Returns
        -------
        array with one value for each row

        Examples
        --------
        >>> pca = IncrementalPCA(1).fit([[-2.0, 0.0], [2.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
        >>> pca.score_samples([[0.0, 0.0]]).round(2)
        array([-2.13])
        """
        likelihood = partial(Scorer.log_likelihood, noise=self.noise_variance_)
        return transform.apply(self._streaming, X, likelihood)

    def score(self, X: Data, y: object = None) -> float:
        """The mean log-likelihood of the rows that are not missing.

        Parameters
        ----------
        X : array, frame, path, a list of those, or an iterator of chunks
            With the features of the training data.
        y : ignored

        Returns
        -------
        float

        Examples
        --------
        >>> pca = IncrementalPCA(1).fit([[-2.0, 0.0], [2.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
        >>> round(pca.score([[0.0, 0.0]]), 2)
        -2.13
        """
        likelihood = partial(Scorer.log_likelihood, noise=self.noise_variance_)
        return transform.mean(self._streaming, X, likelihood)

    def get_covariance(self) -> np.ndarray:
        """The covariance under probabilistic PCA, in the space that was fitted.

        Returns
        -------
        array of (features, features)

        Examples
        --------
        >>> pca = IncrementalPCA(1).fit([[-2.0, 0.0], [2.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
        >>> pca.get_covariance().diagonal().round(2)
        array([2.67, 0.67])
        """
        return derived.model_covariance(self._fit.model, self.noise_variance_, 1)

    def get_precision(self) -> np.ndarray:
        """The inverse of `get_covariance()`.

        Returns
        -------
        array of (features, features)

        Examples
        --------
        >>> pca = IncrementalPCA(1).fit([[-2.0, 0.0], [2.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
        >>> pca.get_precision().diagonal().round(3)
        array([0.375, 1.5  ])
        """
        return derived.model_covariance(self._fit.model, self.noise_variance_, -1)

    def components_on_grid(self) -> Data:
        """The components in the shape of the features.

        Returns
        -------
        xarray.DataArray, or a Dataset for joint variables
            With the features' coordinates, and NaN where they are masked.

        Examples
        --------
        >>> movie = np.random.default_rng(0).normal(size=(20, 3, 4))
        >>> IncrementalPCA(2).fit(movie).components_on_grid().shape
        (2, 3, 4)
        """
        return transform.components_on_grid(self._streaming)

    # For other tools

    def to_xarray(self) -> Data:
        """The patterns on the grid of the data, with coordinates and units.

        Returns
        -------
        xarray.Dataset
            `components`, `covariance_map`, `correlation_map`, `mean`, `explained_variance`, its
            `_ratio`, and North's `sampling_error`. For joint variables the first four come for
            each, as in `components_u`.

        Examples
        --------
        >>> movie = np.random.default_rng(0).normal(size=(20, 3, 4))
        >>> IncrementalPCA(2).fit(movie).to_xarray().correlation_map.shape
        (2, 3, 4)
        """
        return patterns.as_dataset(self._fit)

    def as_linear(self) -> tuple[np.ndarray, np.ndarray]:
        """The projection as one affine map, for rows that are complete and preprocessed.

        Returns
        -------
        weight : array of (components, features)
            0 at features that are not in use.
        bias : array of (components,)

        Examples
        --------
        >>> weight, bias = IncrementalPCA(1).fit([[0.0, 0.0], [2.0, 0.0]]).as_linear()
        >>> np.array([[5.0, 1.0]]) @ weight.T + bias
        array([[4.]])
        """
        return patterns.as_linear(self._fit.model)

    def to_anndata(self, adata: Any, scores: PathLike | None = None) -> None:
        """Put the results where scanpy looks: `obsm["X_pca"]`, `varm["PCs"]` and `uns["pca"]`.

        Parameters
        ----------
        adata : AnnData
            It is changed in place. Its cells and genes may be fewer, or in another order.
        scores : path, optional
            Those that a job wrote. Without them, `adata` is transformed, and so must have the
            values that were fitted: the raw counts, if the model has `preprocess`.

        Returns
        -------
        None

        Examples
        --------
        >>> import anndata
        >>> adata = anndata.AnnData(np.random.default_rng(0).normal(size=(20, 5)))
        >>> IncrementalPCA(2).fit(adata).to_anndata(adata)
        >>> adata.obsm["X_pca"].shape
        (20, 2)
        """
        if scores is None:
            values = np.asarray(transform.apply(self._streaming, adata, Scorer.project))
        else:
            values = single_cell.stored_scores(scores, self._fit, adata.obs_names)
        single_cell.put_into(adata, self._fit, values)

    # Results. After partial_fit they are computed when first asked for.

    @property
    def components_(self) -> np.ndarray:
        """(components, features), with 0 at features that are masked or not selected."""
        return self._fit.model.shown.components

    @property
    def explained_variance_(self) -> np.ndarray:
        """The variance along each component, largest first."""
        return self._fit.model.shown.variances

    @property
    def variance_error_(self) -> np.ndarray:
        """How far each `explained_variance_` may be off."""
        return self._fit.model.variance_errors

    @property
    def explained_variance_ratio_(self) -> np.ndarray:
        """Each component's share of the total variance."""
        return self.explained_variance_ / (self._fit.model.total_variance or 1.0)

    @property
    def singular_values_(self) -> np.ndarray:
        """Those of the centred data."""
        return np.sqrt(self.explained_variance_ * self._fit.summary.degrees_of_freedom)

    @property
    def noise_variance_(self) -> float:
        """The mean of the discarded variances."""
        discarded = self._fit.summary.max_components - self.n_components_
        return self._fit.model.residual_variances[0] / discarded if discarded > 0 else 0.0

    @property
    def n_components_(self) -> int:
        """The number of components that were kept."""
        return len(self.explained_variance_)

    @property
    def solver_(self) -> str:
        """The solver that gave the result."""
        return self._fit.solver

    @property
    def mean_(self) -> np.ndarray:
        """What is subtracted from each row; NaN at features that are not in use."""
        return self._per_feature(derived.mean, np.nan)

    @property
    def var_(self) -> np.ndarray:
        """Each feature's variance, divided by n as in scikit-learn."""
        return self._per_feature(derived.variance, np.nan)

    @property
    def scale_(self) -> np.ndarray:
        """What `standardize` divides each feature by; otherwise ones."""
        return self._per_feature(Summary.scale, 1.0)

    @property
    def feature_mask_(self) -> np.ndarray:
        """True for the features in use."""
        return ~np.isnan(self.mean_)

    @property
    def missing_share_(self) -> float:
        """The share of the fitted values that were gaps."""
        return self._streaming.fit.summary.missing_share

    @property
    def covariance_(self) -> np.ndarray:
        """The sample covariance in the input's units, if the solver kept all of it."""
        fit = self._streaming.fit
        return derived.sample_covariance(fit.summary, fit.options, self.n_features_in_)

    @property
    def n_samples_seen_(self) -> int | float:
        """The rows used, or the sum of their sample weights."""
        count = self._streaming.fit.summary.n_samples
        return int(count) if count.is_integer() else count

    @property
    def n_features_in_(self) -> int:
        """The number of features in the input, whether in use or not."""
        return self._streaming.base.layout.features.size

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The features' names, if the training data had them."""
        names = self._streaming.base.layout.features.names
        if names is None:
            raise AttributeError("The training data had no feature names.")
        return names.astype(object)

    # Plumbing

    def _options(self) -> Options:
        values = {name: getattr(self, name) for name in _OPTIONS}
        if isinstance(self.random_state, np.random.RandomState):
            values["random_state"] = int(self.random_state.get_state()[1][0])  # type: ignore[index]
        return Options(**values)

    @property
    def _resources(self) -> Resources:
        return Resources(self.memory, self.device)

    def _adopt(self, state: Streaming) -> Self:
        self._state, self._given = state, _parameters(self)
        self._in_effect = _scoring_parameters(self)
        return self

    def __copy__(self) -> IncrementalPCA:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        if self.__sklearn_is_fitted__():
            twin._state = self._state.copy()
        return twin

    @property
    def _streaming(self) -> Streaming:
        """The fitted state, under the parameters that take effect as soon as they are set."""
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("This IncrementalPCA is not fitted yet. Call fit or partial_fit.")
        current = _scoring_parameters(self)
        if not all(map(is_, self._in_effect, current)):
            changes = {name: getattr(self, name) for name in _AT_ONCE}
            options = replace(self._state.base.options, **changes)
            self._state, self._in_effect = (
                self._state.with_options(options, self._resources),
                current,
            )
            self._given = ()  # So that partial_fit looks at all parameters again.
        return self._state

    @property
    def _fit(self) -> Fit:
        try:
            return self._streaming.solved
        except InputError as error:
            raise _NoResultYet(str(error)) from None

    def _per_feature(
        self, values: Callable[[Summary, Options], np.ndarray], rest: float
    ) -> np.ndarray:
        fit = self._streaming.fit
        return derived.per_feature(values, fit.summary, fit.options, self.n_features_in_, rest)

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def __sklearn_is_fitted__(self) -> bool:
        return "_state" in self.__dict__

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing != "error"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def load(path: PathLike) -> IncrementalPCA:
    """Open a model file.

    Parameters
    ----------
    path : path or URL
        A file from `IncrementalPCA.save` or from a job.

    Returns
    -------
    IncrementalPCA
        Fitted, and ready for more rows.

    Examples
    --------
    >>> IncrementalPCA(1).fit([[-1.0, 0.0], [1.0, 0.0]]).save("model.npz")
    >>> load("model.npz").n_samples_seen_
    2
    """
    fit = model_file.load(Location.of(path))
    return IncrementalPCA(**vars(fit.options))._adopt(Streaming(fit, Resources()))

"""IncrementalPCA: the scikit-learn face."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, replace
from functools import partial
from operator import attrgetter, is_
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.exceptions import NotFittedError

from streampca.core import derived
from streampca.core.options import Options
from streampca.core.scoring import Scorer
from streampca.core.summary import Summary
from streampca.errors import InputError
from streampca.fitted import transform
from streampca.fitted.fit import Fit
from streampca.fitted.streaming import State
from streampca.location import Location, PathLike
from streampca.storage import model_file

_NAMES = tuple(entry.name for entry in fields(Options))
_parameters = attrgetter(*_NAMES)


class _NoResultYet(InputError, AttributeError):
    """So that `hasattr` and notebooks can look at a stream that has too few rows so far."""


class IncrementalPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """PCA from chunks, with the answer of a batch SVD in float64.

    `X` may be an array (NumPy, Zarr, Dask, xarray, h5py, SciPy sparse), a DataFrame, a path, a
    list of those, or an iterator of chunks. Input in memory gives NumPy results; Zarr, Dask and
    paths give lazy Dask arrays.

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
    missing : {"error", "drop", "mean"}
        What scattered NaN means. Features and rows that are all NaN are always left out.
    sample_axes : int, str or a tuple of them
        The axes of N-d input that index rows. The others are features.
    columns : indices, a mask or names
        Use only these features.
    feature_weights : array or "latitude"
        Multiplies the centred features.
    half_life : float or None
        A row's weight halves with this many later rows.
    memory : str, int or None
        The peak to plan for, such as "2GB". By default, half of the machine's.
    batch_size, copy
        Accepted as in scikit-learn. Neither has any effect, and input is never modified.
    random_state : int
        Seeds the start of the "krylov" solver.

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
        sample_axes: Any = 0,
        columns: Any = None,
        feature_weights: Any = None,
        half_life: float | None = None,
        memory: str | int | None = None,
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
        self.sample_axes = sample_axes
        self.columns = columns
        self.feature_weights = feature_weights
        self.half_life = half_life
        self.memory = memory
        self.batch_size = batch_size
        self.copy = copy
        self.random_state = random_state

    # Learning

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> IncrementalPCA:
        """Fit afresh. A row with `sample_weight` w counts as w rows."""
        return self._adopt(State.fitted(X, sample_weight, self._options()))

    def partial_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, check_input: bool = True
    ) -> IncrementalPCA:
        """Add a batch of any size. If it is refused, the estimator is as it was."""
        state = self.__dict__.get("_state")
        if state is None:
            return self._adopt(State.streamed(X, sample_weight, self._options()))
        if all(map(is_, self._given, _parameters(self))):
            state.add(X, sample_weight)
            return self
        state = state.with_options(self._options())
        state.add(X, sample_weight)
        return self._adopt(state)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, then return the scores of the same data."""
        if isinstance(X, Iterator):
            raise InputError(
                "An iterator can be read only once. Call fit, then transform a new one."
            )
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def merge(self, other: IncrementalPCA) -> IncrementalPCA:
        """A new estimator of this one's rows followed by `other`'s. No data is read."""
        if not isinstance(other, IncrementalPCA):
            raise InputError(
                f"Only another IncrementalPCA can be merged, not {type(other).__name__}."
            )
        return clone(self)._adopt(self._fitted_state.merged(other._fitted_state))

    def with_components(self, n_components: int | float | str | None) -> IncrementalPCA:
        """A new estimator of the same rows with another `n_components`. No data is read."""
        state = self._fitted_state
        recut = state.recut(replace(state.options, n_components=n_components))
        return clone(self).set_params(n_components=n_components)._adopt(recut)

    def save(self, path: PathLike) -> None:
        """Write the model to one .npz file, which `streampca.load` and the jobs read."""
        location = Location.of(path)
        model_file.check_replaceable(location)
        model_file.save(self._fit, location)

    # Applying

    def transform(self, X: Any) -> Any:
        """The scores: the sample axes, then one axis of components."""
        return transform.apply(self._fitted_state, X, Scorer.project)

    def inverse_transform(self, X: Any) -> Any:
        """The data that scores stand for, in the shape and units of the input."""
        return transform.reconstruct(self._fitted_state, X)

    def reconstruction_error(self, X: Any) -> Any:
        """Each row's squared distance from its reconstruction, in the space that was fitted."""
        return transform.apply(self._fitted_state, X, Scorer.errors)

    def hotelling_t2(self, X: Any) -> Any:
        """Each row's squared distance from the mean within the components, in deviations."""
        return transform.apply(self._fitted_state, X, Scorer.t2)

    def score_samples(self, X: Any) -> Any:
        """Each row's log-likelihood under probabilistic PCA."""
        return transform.apply(
            self._fitted_state, X, partial(Scorer.log_likelihood, noise=self.noise_variance_)
        )

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood of the rows that are not missing."""
        likelihood = partial(Scorer.log_likelihood, noise=self.noise_variance_)
        return transform.mean(self._fitted_state, X, likelihood)

    def get_covariance(self) -> np.ndarray:
        """The covariance under probabilistic PCA, in the space that was fitted."""
        return derived.model_covariance(self._fit.model, self.noise_variance_, 1)

    def get_precision(self) -> np.ndarray:
        """The inverse of `get_covariance()`."""
        return derived.model_covariance(self._fit.model, self.noise_variance_, -1)

    def components_on_grid(self) -> Any:
        """The components as an xarray DataArray with the features' coordinates; NaN if masked."""
        return transform.components_on_grid(self._fitted_state)

    # Results. After partial_fit they are computed when first asked for.

    @property
    def components_(self) -> np.ndarray:
        """(components, features), with 0 at features that are masked or not selected."""
        return self._fit.model.components

    @property
    def explained_variance_(self) -> np.ndarray:
        return self._fit.model.variances

    @property
    def variance_error_(self) -> np.ndarray:
        """How far each `explained_variance_` may be off."""
        return self._fit.model.variance_errors

    @property
    def explained_variance_ratio_(self) -> np.ndarray:
        return self._fit.model.variance_ratios

    @property
    def singular_values_(self) -> np.ndarray:
        return np.sqrt(self.explained_variance_ * self._fit.summary.freedom)

    @property
    def noise_variance_(self) -> float:
        """The mean of the discarded variances."""
        discarded = self._fit.summary.rank - self.n_components_
        return self._fit.model.residual_variances[0] / discarded if discarded > 0 else 0.0

    @property
    def n_components_(self) -> int:
        return len(self.explained_variance_)

    @property
    def solver_(self) -> str:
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
    def covariance_(self) -> np.ndarray:
        """The sample covariance in the input's units, if the solver kept all of it."""
        state = self._fitted_state
        return derived.sample_covariance(state.summary, state.options, self.n_features_in_)

    @property
    def n_samples_seen_(self) -> int | float:
        """The rows used, or the sum of their sample weights."""
        count = self._fitted_state.summary.count
        return int(count) if count.is_integer() else count

    @property
    def n_features_in_(self) -> int:
        return self._fitted_state.layout.features.size

    @property
    def feature_names_in_(self) -> np.ndarray:
        if (names := self._fitted_state.layout.features.names) is None:
            raise AttributeError("The training data had no feature names.")
        return names.astype(object)

    # Plumbing

    def _options(self) -> Options:
        values = dict(zip(_NAMES, _parameters(self), strict=True))
        if isinstance(self.random_state, np.random.RandomState):
            values["random_state"] = int(self.random_state.get_state()[1][0])  # type: ignore[index]
        return Options(**values)

    def _adopt(self, state: State) -> IncrementalPCA:
        self._state, self._given = state, _parameters(self)
        return self

    def __copy__(self) -> IncrementalPCA:
        twin = clone(self)
        return twin._adopt(self._state.copy()) if self.__sklearn_is_fitted__() else twin

    @property
    def _fitted_state(self) -> State:
        if "_state" not in self.__dict__:
            raise NotFittedError("This IncrementalPCA is not fitted yet. Call fit or partial_fit.")
        return self._state

    @property
    def _fit(self) -> Fit:
        try:
            return self._fitted_state.fit
        except InputError as error:
            raise _NoResultYet(str(error)) from None

    def _per_feature(self, values: Any, rest: float) -> np.ndarray:
        state = self._fitted_state
        return derived.per_feature(values, state.summary, state.options, self.n_features_in_, rest)

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def __sklearn_is_fitted__(self) -> bool:
        return "_state" in self.__dict__

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing != "error"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def load(path: PathLike) -> IncrementalPCA:
    """The fitted estimator in a model file, from `IncrementalPCA.save` or from a job."""
    fit = model_file.load(Location.of(path))
    return IncrementalPCA(**vars(fit.options))._adopt(State.of(fit))

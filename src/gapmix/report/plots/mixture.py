"""Plots of a mixture: class profiles, BIC and covariance ellipses."""

import textwrap

import numpy as np
from sklearn.utils.validation import check_is_fitted
lazy from matplotlib.axes import Axes
lazy from matplotlib.colors import to_rgb
lazy from matplotlib.patches import Patch

from gapmix.data.adapters.base import TableAdapter
from gapmix.data.column import Column
from gapmix.data.column_types import NUMBERS
from gapmix.data.encoding.encoder import encode_table
from gapmix.estimators.base import TableEstimator, open_prediction_table
from gapmix.estimators.generative import GenerativeClassifier
from gapmix.estimators.growth_mixture import GrowthMixture
from gapmix.estimators.latent_class_estimator import LatentClassEstimator
from gapmix.estimators.mixture import Mixture
from gapmix.mixture.fitted import FittedMixture
from gapmix.mixture.summary.profile import ClassProfile, build_group_profiles
from gapmix.report.plots.axes import (
    Z_95,
    add_legend,
    format_label,
    format_wrapped_label,
    get_series_color,
    get_series_style,
    prepare_axes,
)
from gapmix.report.profile_matrix import ProfileMatrix, ProfileScale, compute_item_moments
from gapmix.utils.errors import InputError
from gapmix.utils.typing import ColumnName, FloatArray, Frame, TableLike
from gapmix.utils.validation import make_unknown_name_error

type MixtureEstimator = LatentClassEstimator | GenerativeClassifier

_ELLIPSE_RADIUS_95 = 2.448  # the square root of the 95% quantile of chi-squared with 2 df
_MAX_SCATTER_POINTS = 3000
_MAX_LEGEND_CLASSES = 20
_MIN_LOG_SCALE_RATIO = 100
_PROFILE_AXIS_LABELS = {
    ProfileScale.PROBABILITY: "probability",
    ProfileScale.ITEM_MEAN: "mean response",
    ProfileScale.STANDARDIZED: "standardized mean",
}


def _get_fitted_mixture(model: MixtureEstimator) -> FittedMixture:
    if isinstance(model, LatentClassEstimator):
        return model.get_fit_record().mixture
    if isinstance(model, GenerativeClassifier):
        check_is_fitted(model)
        return model.fitted_mixture
    raise InputError(f"model must be a mixture or a generative classifier; got a {type(model).__name__}.")


def _list_component_labels(model: MixtureEstimator, n_components: int) -> list[str]:
    """Return each component's index, or for a classifier its class label and its number within that class."""
    if not isinstance(model, GenerativeClassifier):
        return [str(index) for index in range(n_components)]
    class_indices = model.component_classes
    labels = [format_label(label, 14) for label in model.classes_[class_indices]]
    numbers = np.arange(n_components) - class_indices.searchsorted(class_indices) + 1
    if numbers.max() == 1:
        return labels
    return [f"{label}, component {number}" for label, number in zip(labels, numbers, strict=True)]


def _select_group_profile(mixture: FittedMixture, group: object) -> ClassProfile:
    group_profiles = build_group_profiles(mixture)
    if group is None:
        return group_profiles[0]
    for profile in group_profiles:
        if profile.group == group:
            return profile
    group_names = [profile.group for profile in group_profiles if profile.group]
    raise make_unknown_name_error("group with its own parameters", group, group_names)


def _compute_line_values(profile: ClassProfile, matrix: ProfileMatrix) -> tuple[FloatArray, FloatArray]:
    """Return the values on the scale of `matrix` and their within-class SDs, both of shape (n_rows, n_components)."""
    values = np.array([row.values for row in matrix.rows])
    if matrix.scale is ProfileScale.PROBABILITY:
        return values, np.sqrt(values * (1 - values))
    if matrix.scale is ProfileScale.STANDARDIZED:
        return np.array([row.effect_sizes for row in matrix.rows]), np.array([row.relative_sds for row in matrix.rows])
    variances = [compute_item_moments(profile, row.column_index)[1] for row in matrix.rows]
    return values, np.sqrt(variances)


def _draw_profile_lines(
    profile: ClassProfile, matrix: ProfileMatrix, class_labels: list[str], n_samples: float, ax: Axes
) -> None:
    values, sds = _compute_line_values(profile, matrix)
    observed_proportions = np.array(
        [[1 - profile.schema.columns[row.column_index].missing_fraction] for row in matrix.rows]
    )
    class_sizes = observed_proportions * profile.mixing_weights * profile.group_proportion * n_samples
    half_widths = Z_95 * sds / np.sqrt(np.maximum(class_sizes, 1))
    low, high = values - half_widths, values + half_widths
    if matrix.scale is ProfileScale.PROBABILITY:
        low, high = low.clip(0, 1), high.clip(0, 1)
        ax.set_xlim(-0.03, 1.03)
    for index, name in enumerate(class_labels):
        y = np.arange(len(matrix.rows)) + 0.3 * (index / max(len(class_labels) - 1, 1) - 0.5)
        label = f"{name} ({profile.mixing_weights[index]:.0%})"
        ax.plot(values[:, index], y, markersize=4, linewidth=1.2, label=label, **get_series_style(index))
        ax.hlines(y, low[:, index], high[:, index], color=get_series_color(index), linewidth=1)
    if matrix.scale is ProfileScale.STANDARDIZED:
        ax.axvline(0, color="gray", linewidth=0.6, zorder=0)
    ax.set_xlabel(_PROFILE_AXIS_LABELS[matrix.scale])
    add_legend(ax, "class", fontsize=8)


def _draw_profile_heatmap(matrix: ProfileMatrix, class_labels: list[str], ax: Axes) -> None:
    cells = [matrix.list_cells(row) for row in matrix.rows]
    colors = np.array([[to_rgb(cell.color) for cell in row_cells] for row_cells in cells])
    x_edges, y_edges = np.arange(len(class_labels) + 1) - 0.5, np.arange(len(cells) + 1) - 0.5
    ax.pcolormesh(x_edges, y_edges, colors, edgecolors="white", linewidth=0.5)
    for row_index, row_cells in enumerate(cells):
        for class_index, cell in enumerate(row_cells):
            ax.text(class_index, row_index, cell.text, ha="center", va="center", size=7, in_layout=False)
    labels = [f"{name}\n({weight:.0%})" for name, weight in zip(class_labels, matrix.mixing_weights, strict=True)]
    ax.set_xticks(range(len(labels)), [label.replace(", ", ",\n") for label in labels], size=8)
    ax.set_xlabel("class")
    ax.tick_params(length=0)
    ax.spines[["left", "bottom"]].set_visible(False)
    handles = [Patch(color=cell.color, label=cell.text) for cell in reversed(matrix.list_color_key())]
    title = textwrap.fill(matrix.color_label, 14)
    ax.legend(
        handles=handles,
        title=title,
        frameon=False,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        fontsize=8,
        title_fontsize=8,
    )


def profiles(model: MixtureEstimator, ax: Axes | None = None, *, max_rows: int = 30, group: object = None) -> Axes:
    """Plot the means and level probabilities in each class of a mixture or generative classifier.

    A binary column is shown by one level, and an ordered column by its mean, with levels that are not numbers scored
    1, 2 and so on. Only the `max_rows` means and levels that differ most between classes are shown. If parameters
    differ between known groups, `group` selects one, by default the first.

    Up to 12 rows and 4 classes, each class is a line, with 95% intervals that treat class membership as known. Its
    scale is probability if all columns are categorical, the mean response if all are items with the same ordered
    levels, and otherwise standard deviations from the overall mean. More rows or classes are shown as a heatmap, whose
    cells give the values in the units of each column.
    """
    mixture = _get_fitted_mixture(model)
    if isinstance(model, GrowthMixture):
        raise InputError("A GrowthMixture has no profiles. Use plot.curves.")
    profile = _select_group_profile(mixture, group)
    matrix = ProfileMatrix.from_profile(profile, max_rows)
    n_rows = len(matrix.rows)
    class_labels = _list_component_labels(model, len(profile.mixing_weights))
    if matrix.requires_heatmap:
        ax = prepare_axes(ax, max(6.4, 3.6 + 0.6 * len(class_labels)), max(2.6, 1.2 + 0.22 * n_rows))
        _draw_profile_heatmap(matrix, class_labels, ax)
    else:
        ax = prepare_axes(ax, 7.5, 1.6 + 0.3 * n_rows)
        _draw_profile_lines(profile, matrix, class_labels, model.n_samples_, ax)
    x_label_lines = [ax.get_xlabel()]
    if profile.group is not None:
        x_label_lines[0] += f", in group {format_label(profile.group)}"
    if n_rows < matrix.n_available_rows:
        x_label_lines.append(f"(the {n_rows} of {matrix.n_available_rows} means and levels that differ most)")
    ax.set_yticks(range(n_rows), [format_wrapped_label(row.name) for row in matrix.rows], size=8, linespacing=0.9)
    ax.set(xlabel="\n".join(x_label_lines), ylim=(n_rows - 0.5, -0.5))
    return ax


def bic(fit: LatentClassEstimator | Frame, ax: Axes | None = None) -> Axes:
    """Plot BIC by number of classes, from a fitted `Mixture` or from the frame that `analysis.compare` returns."""
    if isinstance(fit, LatentClassEstimator):
        table = fit.candidates_
    elif isinstance(fit, TableEstimator):
        raise InputError(f"fit must be a Mixture or the result of analysis.compare; got a {type(fit).__name__}.")
    else:
        table = fit
    class_counts = np.asarray(table["n_components"])
    bics = np.asarray(table["bic"])
    row_types = np.asarray(table["covariance_type"]) if "covariance_type" in table.columns else np.full(len(bics), "")
    # A covariance type whose best BIC is worse than the smallest model of another would compress the y axis.
    max_bic = bics[class_counts == class_counts.min()].min() * 1.02 + 1
    covariance_types = [name for name in dict.fromkeys(row_types.tolist()) if bics[row_types == name].min() <= max_bic]
    covariance_types = covariance_types or row_types[:1].tolist()
    best_index = int(np.argmax(table["chosen"].to_numpy()) if "chosen" in table.columns else bics.argmin())

    ax = prepare_axes(ax)
    for index, name in enumerate(dict.fromkeys([*covariance_types, row_types[best_index]])):
        ax.plot(class_counts[row_types == name], bics[row_types == name], label=name, **get_series_style(index))
    ax.plot(class_counts[best_index], bics[best_index], "o", markersize=15, markerfacecolor="none", color="black")
    ax.set(xlabel="number of classes", ylabel="BIC (lower is better)", xticks=np.unique(class_counts))
    ax.yaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
    ax.margins(0.07)
    if len(covariance_types) > 1:
        ax.legend(title="covariance", frameon=False)
    return ax


def _compute_plot_limits(column: Column) -> tuple[float, float]:
    """Return the column's valid range, restricted to slightly more than its observed range."""
    codec = column.coding
    margin = 0.02 * (codec.maximum - codec.minimum)
    valid_low, valid_high = codec.limits
    low = max(valid_low, codec.minimum - margin)
    if codec.minimum > 0:
        low = max(low, codec.minimum / 2)
    return low, min(valid_high, codec.maximum + margin, codec.proportion_upper_bound)


def _choose_axis_scale(column: Column) -> str:
    codec = column.coding
    return "log" if codec.is_nonlinear and codec.maximum > _MIN_LOG_SCALE_RATIO * codec.minimum > 0 else "linear"


def _select_ellipse_columns(mixture: FittedMixture, n_samples: float, requested: list[ColumnName]) -> list[int]:
    """Return the indices of the `requested` columns, completed to two by the best-separating numeric columns."""
    schema = mixture.schema
    ranking = ClassProfile(mixture).separation.rank_columns(n_samples)
    numeric_names = [schema.names[index] for index in ranking if index in schema.get_block_indices(NUMBERS)]
    names = requested + [name for name in numeric_names if name not in requested][: 2 - len(requested)]
    if len(names) < 2 or not set(names) <= set(numeric_names):
        raise InputError("ellipses requires two columns x and y whose type in the model is 'numeric' or 'skewed'.")
    return [schema.names.index(name) for name in names]


def ellipses(
    model: MixtureEstimator,
    X: TableLike | TableAdapter,
    x: ColumnName | None = None,
    y: ColumnName | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the numeric columns `x` and `y` of `X`, with the 95% ellipse of each class.

    The default columns are those that best separate the classes. Ellipses are clipped to the range of the columns.
    """
    mixture = _get_fitted_mixture(model)
    column_indices = _select_ellipse_columns(mixture, model.n_samples_, [name for name in (x, y) if name is not None])
    x_column, y_column = mixture.schema.get_columns(column_indices)
    family = mixture.components[NUMBERS]
    means = np.transpose([family.get_marginal(index).compute_encoded_moments()[0] for index in column_indices])
    covariances = family.compute_encoded_covariances(column_indices)
    with open_prediction_table(model, X) as adapter:
        stride = adapter.n_rows // _MAX_SCATTER_POINTS + 1
        if isinstance(model, Mixture):
            table = model.get_fit_record().encoder.encode_table(adapter)
        else:
            table = encode_table(adapter, mixture.schema)
        components = mixture.predict_components(table)[::stride]
    x_values, y_values = mixture.schema.apply_parsers(adapter).read_numbers(column_indices)[:, ::stride]

    ax = prepare_axes(ax)
    angles = np.linspace(0, 2 * np.pi, 100)
    unit_circle = np.array([np.cos(angles), np.sin(angles)])
    for index, (mean, covariance) in enumerate(zip(means, covariances, strict=True)):
        is_member = components == index
        style = get_series_style(index)
        ax.scatter(x_values[is_member], y_values[is_member], s=10, alpha=0.5, linewidths=0, label=str(index), **style)
        outline = mean[:, None] + _ELLIPSE_RADIUS_95 * np.linalg.cholesky(covariance) @ unit_circle
        x_outline, y_outline = (
            np.clip(column.coding.from_standard(coordinates), *_compute_plot_limits(column))
            for column, coordinates in zip((x_column, y_column), outline, strict=True)
        )
        ax.plot(x_outline, y_outline, color=get_series_color(index))
    ax.set(
        xlabel=format_label(x_column.name),
        ylabel=format_label(y_column.name),
        xscale=_choose_axis_scale(x_column),
        yscale=_choose_axis_scale(y_column),
    )
    if len(means) <= _MAX_LEGEND_CLASSES:
        add_legend(ax, "class", markerscale=2)
    return ax

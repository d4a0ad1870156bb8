"""Migrate the tree of a version 1 model file to version 2.

This module depends only on the tags and keys of the two formats, not on any model class.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gapmix.persistence.codec import RecordNode, parse_tree
from gapmix.utils.typing import Array, JsonValue


class _SubmodelFormat(NamedTuple):
    """The version 2 names of a submodel's records. `statistics_keys` is separated by spaces."""

    name: str
    parameters_tag: str
    statistics_tag: str = ""
    statistics_keys: str = ""


# By the version 1 tag of the parameters.
_SUBMODEL_FORMATS = {
    "ShareParameters": _SubmodelFormat("latent", "shares"),
    "CovariateParameters": _SubmodelFormat("latent", "covariate_shares"),
    "LabelledShareParameters": _SubmodelFormat(
        "latent", "labelled_shares", "labelled_share_statistics", "sizes labelled"
    ),
    "CategoricalParameters": _SubmodelFormat("levels", "categorical", "categorical_statistics", "counts"),
    "DiagonalParameters": _SubmodelFormat(
        "numbers", "diagonal_gaussian", "diagonal_gaussian_statistics", "sizes linear square"
    ),
    "FullParameters": _SubmodelFormat("numbers", "full_gaussian"),
    "PoissonParameters": _SubmodelFormat("count", "poisson", "poisson_statistics", "sizes sums"),
    "MultinomialParameters": _SubmodelFormat("multinomial", "multinomial", "multinomial_statistics", "counts"),
}
_RENAMED_TAGS = {"Starts": "starts", "Candidates": "candidates", "Trees": "trees", "Uncertainty": "uncertainty"}
_RANGE_KEYS = "minimum maximum whole"
_SCALING_KEYS = f"{_RANGE_KEYS} center scale step spread"
# The version 2 tag and keys of each column type's codec.
_CODEC_FORMATS = {
    "categorical": ("levels", "levels frequencies"),
    "discrete": ("number_levels", f"levels frequencies {_RANGE_KEYS}"),
    "heaped": ("bins", f"levels frequencies {_RANGE_KEYS} edges bin_values tallies"),
    "skewed": ("log", f"{_SCALING_KEYS} offset step_at"),
    "numeric": ("affine", _SCALING_KEYS),
    "count": ("counts", f"{_RANGE_KEYS} mean"),
    "multinomial": ("bag", f"{_RANGE_KEYS} mean_total"),
    "ignore": ("no_coding", ""),
}
_NORMAL_SCORES_FORMAT = ("normal_scores", f"{_SCALING_KEYS} knots atoms")
_RENAMED_ESTIMATOR_KEYS = {
    "_density": "mixture",
    "_tally": "running_statistics",
    "_filler": "imputer",
    "_classes": "target_classes",
}


def migrate_tree(root: JsonValue, arrays: dict[str, Array]) -> object:
    """Parse a version 1 model, and return the tree that `parse_tree` gives for the same model in version 2."""
    tree = parse_tree(root, arrays, unreferenced_tags={*_SUBMODEL_FORMATS, "Starts", "Candidates"})
    _migrate_nodes_postorder(tree, set())
    return tree


def _migrate_nodes_postorder(tree: object, visited: set[RecordNode]) -> None:
    """Migrate each node in `tree` once, after the nodes that it contains."""
    if isinstance(tree, list | tuple):
        for item in tree:
            _migrate_nodes_postorder(item, visited)
    elif isinstance(tree, RecordNode) and tree not in visited:
        visited.add(tree)
        _migrate_nodes_postorder(list(tree.fields.values()), visited)
        _migrate_node(tree)


def _migrate_node(node: RecordNode) -> None:
    """Rewrite the tag and fields of `node` in place."""
    fields = node.fields
    match node.tag:
        case _ if node.params is not None:
            _migrate_estimator(node)
        case "Column":
            _migrate_column(node)
        case "Schema":
            _migrate_schema(node)
        case "Density":
            node.tag = "mixture"
            fields["parameters"] = _migrate_parameters(fields["parameters"])
        case "Tally":
            node.tag = "running_statistics"
            fields["statistics"] = _migrate_statistics(fields["reference"], fields["statistics"])
            fields["reference"] = _migrate_parameters(fields["reference"])
        case "Inputs":
            _migrate_inputs(node)
        case "Linear":
            node.tag = "linear_imputer"
            fill_values = np.zeros(len(fields["slots"]))
            terms = _build_terms(fields["slots"], fields["codes"], fields["centres"], fields["scales"], fill_values)
            node.fields = {"terms": terms, "coefficients": fields["coefficients"]}
        case "Filler":
            node.tag = "blended_imputer"
            fields["mixture"] = fields.pop("density")
        case tag if tag not in _SUBMODEL_FORMATS:  # Parameters are migrated with the record that contains them.
            node.tag = _RENAMED_TAGS[tag]


def _migrate_estimator(node: RecordNode) -> None:
    """Separate parameters from fitted state by scikit-learn's underscore convention, and drop leading underscores."""
    fields = node.fields
    node.params = {name: value for name, value in fields.items() if "_" not in (name[0], name[-1])}
    node.fields = {
        _RENAMED_ESTIMATOR_KEYS.get(name, name.lstrip("_")): value
        for name, value in fields.items()
        if name not in node.params
    }
    if node.tag == "Mixture" and "schema_" in fields:
        node.fields.setdefault("is_weighted", False)


def _migrate_column(node: RecordNode) -> None:
    """Move the fields that describe a column's values into a codec record."""
    fields = node.fields
    fields |= {"mean": fields["center"], "mean_total": fields["center"], "atoms": fields["piles"].reshape(2, -1)}
    codec_tag, codec_keys = _NORMAL_SCORES_FORMAT if fields["knots"].size else _CODEC_FORMATS[fields["type"]]
    node.tag = "column"
    node.fields = {key: fields[key] for key in ("name", "type", "dtype", "categories", "hole_share", "reason")}
    node.fields["coding"] = RecordNode(codec_tag, {key: fields[key] for key in codec_keys.split()})
    node.fields["role"] = "carried" if fields["type"] == "ignore" else "modelled"


def _migrate_schema(node: RecordNode) -> None:
    """Turn the list of covariates into column roles, and give all multinomial columns one codec."""
    node.tag = "schema"
    columns = list(node.fields["columns"])
    for index in node.fields.pop("covariates", ()):
        columns[index] = RecordNode("column", columns[index].fields | {"role": "covariate"})
    node.fields["columns"] = tuple(columns)
    multinomial_columns = [column for column in columns if column.fields["type"] == "multinomial"]
    for column in multinomial_columns:  # Version 1 stored the mean total only in the first of them.
        column.fields["coding"] = multinomial_columns[0].fields["coding"]


def _get_submodel_name(index: int, parameters: RecordNode) -> str:
    """Return the name of the submodel at `index`. A categorical family after index 1 models the missingness pattern."""
    name = _SUBMODEL_FORMATS[parameters.tag].name
    return "missing" if name == "levels" and index > 1 else name


def _migrate_parameters(parameters: Sequence[RecordNode]) -> dict[str, RecordNode]:
    """Convert a tuple of submodel parameters to a dict by submodel name."""
    return {
        _get_submodel_name(index, node): RecordNode(
            _SUBMODEL_FORMATS[node.tag].parameters_tag,
            {key.removeprefix("word_"): array for key, array in node.fields.items()},
        )
        for index, node in enumerate(parameters)
    }


def _migrate_statistics(
    parameters: Sequence[RecordNode], statistics: Sequence[Sequence[Array]]
) -> dict[str, RecordNode]:
    """Convert the untagged tuples in `statistics` to records, by the names of the submodels in `parameters`."""
    records = {}
    for index, node in enumerate(parameters):
        submodel_format = _SUBMODEL_FORMATS[node.tag]
        fields = dict(zip(submodel_format.statistics_keys.split(), statistics[index], strict=True))
        records[_get_submodel_name(index, node)] = RecordNode(submodel_format.statistics_tag, fields)
    return records


def _migrate_inputs(node: RecordNode) -> None:
    """Express a linear model's numeric inputs and missing-value indicators as design terms."""
    fields = node.fields
    n_numeric = len(fields["means"])
    n_indicators = len(fields["flagged"])
    terms = _build_terms(
        columns=np.append(np.arange(n_numeric), fields["flagged"]),
        codes=np.append(np.zeros(n_numeric), np.full(n_indicators, -1)),
        centers=np.append(fields["origins"], np.zeros(n_indicators)),
        scales=np.append(fields["scales"], np.ones(n_indicators)),
        fill_values=np.append(fields["means"], np.zeros(n_indicators)),
    )
    node.tag = "inputs"
    node.fields = {"schema": fields["schema"], "terms": terms}


def _build_terms(columns: Array, codes: Array, centers: Array, scales: Array, fill_values: Array) -> RecordNode:
    integer_fields = {"columns": columns.astype(np.int64), "codes": codes.astype(np.int64)}
    return RecordNode("terms", integer_fields | {"centres": centers, "scales": scales, "fills": fill_values})

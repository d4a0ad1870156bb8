"""Validate the covariates, associations, direct effects and known groups of a model, and resolve their column names."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gapmix.data.adapters.factory import detect_container
from gapmix.data.column_types import MULTINOMIAL
from gapmix.data.encoding.encoded_table import EncodedTable
from gapmix.data.schema.dependencies import DEPENDENCY_COLUMN_TYPES, ColumnDependencies, get_block_group
from gapmix.data.schema.schema import Schema
from gapmix.mixture.families.associated import MAX_JOINT_TABLE_SIZE
from gapmix.utils.errors import InputError
from gapmix.utils.text import format_list
from gapmix.utils.typing import ColumnName
from gapmix.utils.validation import check_choice, make_unknown_name_error

_EFFECT_TYPES = ("by_class", "common")


def parse_column_names(parameter: str, value: object) -> list[ColumnName]:
    """Return the column names in `value`, which is None, one name or an iterable of names."""
    if detect_container(value) != "numpy":
        raise InputError(
            f"{parameter} takes the names of columns of X, not a table; got {type(value).__name__}. "
            f"Add the columns to X."
        )
    if value is None:
        return []
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [value]


@dataclass(frozen=True, kw_only=True)
class DependencySettings:
    """The `Mixture` parameters of the same names, as the caller passed them."""

    covariates: object
    associations: object
    association_type: str
    direct_effects: object
    direct_effect_type: str
    groups: object
    invariant: object

    def list_group_names(self) -> list[ColumnName]:
        """Return the name of the group column, or an empty list."""
        names = parse_column_names("groups", self.groups)
        if len(names) > 1:
            raise InputError(f"groups takes the name of one column of X; got {format_list(names)}. Combine them.")
        return names

    def list_covariate_names(self) -> list[ColumnName]:
        """Return all columns that the mixing weights depend on, including the group and those with direct effects."""
        group_names = self.list_group_names()
        names = [*parse_column_names("covariates", self.covariates), *group_names]
        for covariate_names in self._parse_direct_effects().values():
            names += covariate_names
        return list(dict.fromkeys(names))

    def resolve_dependencies(self, schema: Schema) -> ColumnDependencies:
        """Return the settings as dependencies among the columns of `schema`."""
        check_choice("association_type", self.association_type, _EFFECT_TYPES)
        check_choice("direct_effect_type", self.direct_effect_type, _EFFECT_TYPES)
        if self.groups is None and self.invariant is not True:
            raise InputError(f"invariant={self.invariant!r} requires groups.")
        direct_effects = {
            _find_categorical_column(schema, "direct_effects", item): tuple(sorted(set(map(schema.names.index, names))))
            for item, names in self._parse_direct_effects().items()
        }
        dependencies = ColumnDependencies(
            associations=self._resolve_associations(schema),
            common_associations=self.association_type == "common",
            direct_effects=tuple(sorted(direct_effects.items())),
            common_effects=self.direct_effect_type == "common",
            group=next(map(schema.names.index, self.list_group_names()), None),
            group_specific=find_varying_columns(self.invariant, schema),
        )
        _check_dependencies(schema, dependencies)
        return dependencies

    def _parse_direct_effects(self) -> dict[ColumnName, list[ColumnName]]:
        if self.direct_effects is None:
            return {}
        if not isinstance(self.direct_effects, Mapping):
            raise InputError(
                f"direct_effects must be a dict such as {{'item': ['covariate']}}; got {self.direct_effects!r}."
            )
        effects = {item: parse_column_names("direct_effects", names) for item, names in self.direct_effects.items()}
        return {item: names for item, names in effects.items() if names}

    def _resolve_associations(self, schema: Schema) -> tuple[tuple[int, int], ...]:
        pairs = set()
        for pair in parse_column_names("associations", self.associations):
            if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[0] == pair[1]:
                raise InputError(f"associations must be pairs of columns, such as [('a', 'b')]; got {pair!r}.")
            first, second = sorted(_find_categorical_column(schema, "associations", name) for name in pair)
            pairs.add((first, second))
        return tuple(sorted(pairs))


def find_varying_columns(invariant: object, schema: Schema) -> tuple[int, ...]:
    """Return the indices of the columns that the `invariant` parameter allows to differ between groups or waves."""
    if invariant is True:
        return ()
    if schema.informative or schema.get_block_indices(MULTINOMIAL):
        raise InputError(
            f"invariant must be True with multinomial columns or missing='informative'; got {invariant!r}."
        )
    invariant_names = [] if invariant is False else parse_column_names("invariant", invariant)
    invariant_indices = {_find_modeled_column(schema, "invariant", name) for name in invariant_names}
    return tuple(
        index
        for index, column in enumerate(schema.columns)
        if column.role == "modelled" and index not in invariant_indices
    )


def check_groups_observed(schema: Schema, table: EncodedTable) -> None:
    """Raise `InputError` if a group-specific or wave-specific column has no observed value in some group or wave."""
    for name, block in table.blocks.items():
        group = get_block_group(name)
        if group is None:
            continue
        is_empty = (block.is_missing(block.values) | (table.weights == 0)).all(axis=1)
        if is_empty.any():
            column_name = schema.names[block.column_indices[is_empty.argmax()]]
            group_label = f"{'wave' if schema.panel else 'group'} {schema.groups[group]!r}"
            raise InputError(
                f"Column {column_name!r} has only missing values in {group_label}, so its distribution there cannot "
                "be estimated. Add it to invariant."
            )


def _find_modeled_column(schema: Schema, parameter: str, name: ColumnName) -> int:
    if name not in schema.names:
        raise make_unknown_name_error(f"column in {parameter}", name, schema.names)
    index = schema.names.index(name)
    column = schema.columns[index]
    if column.role != "modelled":
        role = "excluded from the model" if column.is_passthrough else "a covariate"
        raise InputError(f"{parameter} names {name!r}, which is {role}.")
    return index


def _find_categorical_column(schema: Schema, parameter: str, name: ColumnName) -> int:
    index = _find_modeled_column(schema, parameter, name)
    column = schema.columns[index]
    if column.type not in DEPENDENCY_COLUMN_TYPES or len(column.levels) < 2:
        message = f"{parameter} takes categorical columns with two or more levels, but {name!r} is {column.type}."
        if parameter == "associations" and not column.levels:
            message += " For numeric columns, use covariance_type='tied' or 'full'."
        raise InputError(message)
    return index


def _check_dependencies(schema: Schema, dependencies: ColumnDependencies) -> None:
    """Raise `InputError` for a combination of dependencies that no family supports."""
    direct_effects = dict(dependencies.direct_effects)
    for clique in dependencies.cliques:
        names = format_list(schema.names[index] for index in clique)
        if math.prod(len(column.levels) + 1 for column in schema.get_columns(clique)) > MAX_JOINT_TABLE_SIZE:
            raise InputError(
                f"The associated columns {names} have a contingency table of over {MAX_JOINT_TABLE_SIZE:,} cells. "
                "Use fewer associations."
            )
        if direct_effects.keys() & set(clique):
            raise InputError(
                f"A column cannot have both an association and a direct effect, but one of {names} does. "
                "Remove it from associations or from direct_effects."
            )
        if len({index in dependencies.group_specific for index in clique}) > 1:
            raise InputError(f"invariant must include all or none of the associated columns {names}.")
    for index, covariate_indices in direct_effects.items():
        if index in dependencies.group_specific and dependencies.group in covariate_indices:
            raise InputError(
                f"{schema.names[index]!r} is not invariant, so a direct effect of the group on it is redundant. "
                "Remove the group from direct_effects."
            )

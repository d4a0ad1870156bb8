"""Dependencies of columns within a class: on each other, on covariates, or on an observed group.

Such columns are moved to separate blocks, which are named ``block_type[:column_index][|group_index]``.
"""

from typing import NamedTuple

from gapmix.utils.records import stored

ASSOCIATED = "associated"
DIRECT_EFFECTS = "affected"  # model files store block names, so this value is fixed
DEPENDENCY_COLUMN_TYPES = ("categorical", "discrete")  # the types that support associations and direct effects


@stored(
    "links", "associations common_associations common_effects group", effects="direct_effects", varying="group_specific"
)
class ColumnDependencies(NamedTuple):
    """The exceptions to local independence. Columns are identified by their indices in the schema.

    Attributes
    ----------
    associations : tuple of (int, int)
        Pairs of columns that are associated within a class.
    direct_effects : tuple of (int, tuple of int)
        Each dependent column, with the covariates that have a direct effect on it.
    common_associations, common_effects : bool
        Whether the association and effect parameters are equal across classes.
    group : int or None
        The covariate that holds each row's observed group.
    group_specific : tuple of int
        The columns whose distributions differ between groups.
    """

    associations: tuple[tuple[int, int], ...] = ()
    common_associations: bool = False
    direct_effects: tuple[tuple[int, tuple[int, ...]], ...] = ()
    common_effects: bool = True
    group: int | None = None
    group_specific: tuple[int, ...] = ()

    @property
    def has_dependencies(self) -> bool:
        """Whether any of `associations`, `direct_effects` and `group_specific` is non-empty."""
        return bool(self.associations or self.direct_effects or self.group_specific)

    @property
    def cliques(self) -> list[list[int]]:
        """The sets of columns that `associations` connect, each sorted."""
        cliques: list[set[int]] = []
        for pair in map(set, self.associations):
            overlapping = [clique for clique in cliques if clique & pair]
            cliques = [*(clique for clique in cliques if not clique & pair), pair.union(*overlapping)]
        return sorted(map(sorted, cliques))

    def split_blocks(self, blocks: dict[str, list[int]], n_groups: int) -> dict[str, list[int]]:
        """Move dependent columns from `blocks` to separate blocks, with one per group for group-specific columns."""
        dependent_blocks = {f"{ASSOCIATED}:{clique[0]}": clique for clique in self.cliques}
        dependent_blocks |= {f"{DIRECT_EFFECTS}:{index}": [index] for index, _ in self.direct_effects}
        dependent_indices = {*indices for indices in dependent_blocks.values()}
        independent_blocks = {
            name: [index for index in indices if index not in dependent_indices] for name, indices in blocks.items()
        }
        result = {}
        for name, indices in (independent_blocks | dependent_blocks).items():
            result[name] = [index for index in indices if index not in self.group_specific]
            group_specific_indices = [index for index in indices if index in self.group_specific]
            result |= {f"{name}|{group}": group_specific_indices for group in range(n_groups)}
        return {name: indices for name, indices in result.items() if indices}


NO_DEPENDENCIES = ColumnDependencies()


def get_block_type(block_name: str) -> str:
    """Return the prefix of `block_name` that selects the block's family."""
    return block_name.partition("|")[0].partition(":")[0]


def get_block_group(block_name: str) -> int | None:
    """Return the index of the group whose rows the block holds, or None if it holds all rows."""
    group = block_name.partition("|")[2]
    return int(group) if group else None

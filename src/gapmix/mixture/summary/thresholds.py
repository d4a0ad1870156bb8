"""Statistical thresholds of the warnings about a fitted mixture."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WarningThresholds:
    """Thresholds that decide which warnings are shown. They do not affect the fit."""

    # Components whose unconstrained parameters all agree within this tolerance are the same up to convergence.
    duplicate_atol: float = 1e-3
    # A component with less than this fraction of one average row is empty.
    max_empty_rows: float = 0.5
    # A class is too small to estimate reliably below `min_class_weight`, or below `min_class_rows` unless it holds at
    # least `major_class_weight` of a small table.
    min_class_weight: float = 0.01
    min_class_rows: int = 10
    major_class_weight: float = 0.2
    # A class restates one column if that column explains over `min_defining_information` of the membership entropy,
    # and no other explains `max_incidental_information`.
    min_defining_information: float = 0.85
    max_incidental_information: float = 0.1
    # The Bhattacharyya distance of two normal classes that are 0.9 standard deviations apart.
    min_class_distance: float = 0.1
    # The two halves of one unimodal distribution of ratings have a Bhattacharyya distance of about 1.2.
    max_continuum_distance: float = 1.5
    # Classes lie on a line if one principal axis has this fraction of the variance of their mean ranks, and that
    # variance is not negligible.
    min_continuum_fraction: float = 0.97
    min_continuum_variance: float = 0.01
    # With more classes, the model is a density estimate, and its classes are not interpreted.
    max_interpreted_classes: int = 30


WARNING_THRESHOLDS = WarningThresholds()

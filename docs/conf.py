"""Sphinx configuration for the manual, which `make docs` builds."""

import gapmix

project = "gapmix"
release = gapmix.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
default_role = "literal"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_default_options = {"members": True, "inherited-members": "BaseEstimator,object,tuple,list,BaseException"}
napoleon_use_ivar = True


def _skip_inherited_member(app, what, name, member, skip, options):
    """Omit the methods for metadata routing and output containers, which scikit-learn documents."""
    return True if name.endswith("_request") or name in ("get_metadata_routing", "set_output") else None


def setup(app):
    """Register the autodoc hook."""
    app.connect("autodoc-skip-member", _skip_inherited_member)

"""Sphinx's settings."""

from importlib import metadata

project = html_title = "rjax"
release = metadata.version("rjax")
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "website.api",
    "website.links",
]
myst_heading_anchors = 3
add_module_names = False
toc_object_entries_show_parents = "hide"

default_role = "literal"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
# These three show the type of a result, but not of each parameter: `ArrayLike` alone fills a line.
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_use_param = False
napoleon_numpy_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]  # so that names can share a line
smartquotes_action = "D"  # dashes only: the quotes around an array's shape stay straight
# Types with no page to link to: those of other packages, as the build is offline, and one of ours.
nitpick_ignore = [("py:class", "rjax.kernels.base.BaseKernel")]
nitpick_ignore_regex = [("py:.*", r"(?!rjax\.).*")]

html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_show_copyright = html_copy_source = False
html_show_search_summary = False  # it needs a web server

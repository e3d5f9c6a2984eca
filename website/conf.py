"""Sphinx's settings."""

from importlib import metadata

project = html_title = "rjax"
release = metadata.version("rjax")
extensions = ["myst_parser", "website.links"]
myst_heading_anchors = 3
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_show_copyright = html_copy_source = False
html_show_search_summary = False  # it needs a web server

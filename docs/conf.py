"""Sphinx's settings. Build with `make docs`."""

from ebr_lightning import __version__ as release

project = "ebr-lightning"
html_title = f"{project} {release}"
html_theme = "furo"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "code"  # docstrings mark code as Markdown does
autodoc_default_options = {
    "members": True,
    "member-order": "bysource",
    "exclude-members": "function, take_penalty",
}
autodoc_inherit_docstrings = False

"""The site: `tox -e docs`."""

import re
from typing import Any

import shardcheck

project = "shardcheck"
release = shardcheck.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "code"  # Docstrings mark code as Markdown does.
smartquotes = False  # It would turn the dashes of an option into one.
autodoc_typehints = "none"
autodoc_preserve_defaults = True
napoleon_use_param = False


def _allow_plurals(app: Any, what: str, name: str, obj: Any, options: Any, lines: list[str]) -> None:
    """reStructuredText needs an escaped space between code and a letter after it."""
    spaced = lambda found: rf"{found[1]}\ s" if found[2] else found[1]
    lines[:] = [re.sub(r"(`[^`]+`)(s?)", spaced, line) for line in lines]


def setup(app: Any) -> None:
    app.connect("autodoc-process-docstring", _allow_plurals)

from importlib.metadata import version as installed

project = "spide_scverse"
author = "The spide_scverse developers"
copyright = author
release = installed(project)

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "jupyter_execute", "**/.ipynb_checkpoints"]
default_role = "literal"
autodoc_typehints = "none"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
# The notebooks are stored with their figures, and the tests run them.
nb_execution_mode = "off"
html_theme = "sphinx_book_theme"
html_title = project


def returns_as_prose(app, what, name, obj, options, lines):
    """Napoleon would read each line of a Returns section as a type."""
    if "Returns" in lines:
        heading = lines.index("Returns")
        lines[heading : heading + 2] = ["", "", ".. rubric:: Returns", ""]


def setup(app):
    app.connect("autodoc-process-docstring", returns_as_prose, priority=100)

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))

project = "explainmetrics"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon", "option_docs"]
html_theme = "furo"
html_title = project
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autosummary_generate = False
napoleon_use_ivar = True
add_module_names = False
toc_object_entries_show_parents = "hide"
html_static_path = html_css_files = ["wide.css"]
html_show_copyright = False

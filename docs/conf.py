"""Sphinx's settings for the manual."""

project = "FedSAP"
extensions = ["myst_parser"]
myst_heading_anchors = 4
html_theme = "furo"
html_title = project
html_show_copyright = False
html_show_sourcelink = False

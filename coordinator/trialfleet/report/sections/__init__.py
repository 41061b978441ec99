"""One module for each section of the page. Each has a template of the same name."""

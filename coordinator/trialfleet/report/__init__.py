"""The views of a run. They make up the report, one page that needs no script, and the dashboard's pages."""

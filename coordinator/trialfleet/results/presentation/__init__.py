"""A run's findings in words, for the terminal, the report and MCP. Each design has its own presentation."""

"""Connections to other tools: the MCP server, webhooks and Prometheus."""

"""The tools that `trialfleet mcp` gives an agent."""

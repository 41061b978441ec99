"""The tasks that workers run, and the plug-ins behind them."""

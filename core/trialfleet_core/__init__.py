"""Studies, options, the protocol and receipts. Nothing here knows a queue or a database."""

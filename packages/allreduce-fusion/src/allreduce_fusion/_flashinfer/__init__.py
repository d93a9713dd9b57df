"""The older functions and the named workspaces that FlashInfer's callers use."""

"""The command ep-cuda."""

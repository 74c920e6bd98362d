"""`ep-cuda doctor`. Only command.py needs more than the standard library; the rest is tried in a child."""

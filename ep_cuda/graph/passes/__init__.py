"""Passes over the tasks of a graph, one in each file. pipeline.py orders them. Private."""

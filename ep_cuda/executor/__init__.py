"""Turns a model into programs and runs them. Private."""

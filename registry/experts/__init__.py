"""Mixtures of experts, whose routing stays on the device."""

"""Liveness, aliasing and arena packing: pure functions of sizes and lifetimes. Private."""

"""The ops that have kernels, one file for each family. Private."""

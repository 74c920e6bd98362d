"""A load test of the example server, on aiohttp."""

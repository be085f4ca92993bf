"""The computed parts of the look-up pages. sphinxext/computed.py writes them."""

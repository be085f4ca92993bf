"""Scripts that compute parts of the look-up pages. sphinxext/computed.py runs them."""

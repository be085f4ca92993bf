"""What to try: the samples, and the other layouts, sizes, dtypes and values that follow."""

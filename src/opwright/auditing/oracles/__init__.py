"""What is right: ways to judge a result or a gradient. None of them knows of a check."""

"""The reproductions that test_troubleshooting.py runs, one for each entry of the page."""

"""The back end that runs all episodes in one GPU kernel."""

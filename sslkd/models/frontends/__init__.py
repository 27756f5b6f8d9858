"""Frontends, which compute a network's inputs from stored features and, optionally, audio."""

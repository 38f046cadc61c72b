"""Conversations: the queue of turns, the history that each turn sees, and the summary of older turns."""

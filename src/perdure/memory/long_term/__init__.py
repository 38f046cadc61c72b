"""Long-term memory about each user: the store, recall at the start of a task, episodes, facts and the memory tools."""

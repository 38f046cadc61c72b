"""What an agent remembers: conversations, long-term memory, knowledge and lessons."""

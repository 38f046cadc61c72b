"""All that a task does outside its workflow. `registry.py` lists the activities, and `wrapper.py` wraps each one."""

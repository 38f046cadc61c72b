"""One model call: build the prompt, fit it, send it, parse the reply and record it. `call.py` is the entry point."""

"""Loading of an app from a Python file, a module or a YAML file."""

"""Text, image and attachment extraction from PDF, Office, e-mail, CSV, HTML, Markdown, text and image files.

`formats` detects a file's type, and `reader` runs the converter for that type in a subprocess. Any visible content that
a converter cannot extract is listed in the result's `omissions`.
"""

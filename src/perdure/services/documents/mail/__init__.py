"""E-mail messages: MIME, and Outlook's own formats."""

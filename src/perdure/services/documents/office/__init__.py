"""Word, Excel and PowerPoint files in their current and legacy formats, OpenDocument, RTF and CSV."""

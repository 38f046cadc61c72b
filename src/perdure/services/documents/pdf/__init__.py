"""Text extraction and page rendering for PDF files."""

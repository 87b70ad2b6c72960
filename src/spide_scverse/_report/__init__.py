"""The analysis as one HTML file."""

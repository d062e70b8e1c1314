"""The scans over time and their derivative rule. It knows no particular cell."""

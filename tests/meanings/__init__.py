"""Small models whose results a conversion must keep."""
